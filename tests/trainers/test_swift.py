"""Real ms-swift's GRPO, through its own command."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from store import Run
from tests import commands, tiny_models
from workbench.recording import fork_launcher

OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HF": "1"}
FLAGS = f"""rlhf --rlhf_type grpo --model_type llama --template default --template_backend swift
    --external_plugins {Path(__file__).parent / "scripts" / "swift_rewards.py"} --check_model false
    --tuner_type full --torch_dtype float32 --use_cpu true --bf16 false --fp16 false --max_steps 3
    --per_device_train_batch_size 4 --gradient_accumulation_steps 2 --num_generations 4
    --max_completion_length 8 --learning_rate 0.003 --logging_steps 1 --temperature 1
    --output_dir out --add_version false --report_to none --dataloader_num_workers 0
    --gradient_checkpointing false"""
WEIGHTED = "--reward_funcs letters brevity --reward_weights 1 2"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tiny_models.save_model(tmp_path_factory.mktemp("model"), attention_dropout=0.0)
    shutil.copytree(path / "tokenizer", path, dirs_exist_ok=True)
    # ms-swift crashes on an empty response, recorded or not.
    generation = json.loads((file := path / "generation_config.json").read_text())
    file.write_text(json.dumps(generation | {"min_new_tokens": 1}))
    prompts = [first + "b" * count for first in "abcdefgh" for count in range(4)]
    rows = (
        {"messages": [{"role": "user", "content": p}], "solution": p[0], "task": f"size_{len(p)}"}
        for p in prompts
    )
    (path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="module")
def command(get_trainer_python, model):
    data = ("--model", model, "--dataset", model / "rows.jsonl")
    program = get_trainer_python("ms-swift").with_name("swift")
    return lambda flags: (program, *FLAGS.split(), *data, *flags.split())


@pytest.fixture(scope="module")
def train(record, command, tmp_path_factory):
    def record_training(flags):
        home = tmp_path_factory.mktemp("swift")
        done = record("run", *command(flags), cwd=home, **OFFLINE)
        assert done.returncode == 0, done.stderr
        return Run(home / "run")

    return record_training


@pytest.fixture(scope="module")
def run(train):
    return train(WEIGHTED)


def read_logged_metric(run, name):
    lines = (run.path.parent / "out" / name).read_text().splitlines()
    return list(map(json.loads, lines))


def read_notes(run):
    return [r["message"] for r in run.rows("FROM events WHERE kind IN ('gap', 'warning')")]


def test_recorded_signals_equal_the_trainers_log(run):
    info = run.info()
    assert (info.source, info.status, read_notes(run)) == ("ms-swift", "finished", [])
    assert info.source not in fork_launcher.TRAINER_KEYS and list(run.checkpoints()) == [3]
    assert set(run.table("groups")["answer"]) <= set("abcdefgh")
    for step, log in enumerate(read_logged_metric(run, "logging.jsonl")[:3], 1):
        rollouts, tokens = (run.table(name, step=step) for name in ("rollouts", "tokens"))
        assert rollouts["reward"].mean() == pytest.approx(log["reward"], abs=1e-6)
        assert len(tokens) / 8 == pytest.approx(log["completions/mean_length"])
        assert run.signals()["grad_norm"][step] == pytest.approx(log["grad_norm"], abs=1e-6)
        rewards = rollouts.groupby("group_id")["reward"]
        spread = rewards.transform("std") + 1e-4
        advantages = (rollouts["reward"] - rewards.transform("mean")) / spread
        assert list(rollouts["advantage"]) == pytest.approx(list(advantages), abs=1e-4)
        # It logs the mean over micro-batches of each one's mean over tokens.
        sums = rollouts.groupby(rollouts.index // 4)[["kl_k3", "trained_tokens"]].sum()
        assert (sums["kl_k3"] / sums["trained_tokens"]).mean() == pytest.approx(log["kl"], abs=1e-4)


def test_groups_have_their_dataset_rows(run):
    groups = run.rows(
        "SELECT g.prompt AS text, g.slice, g.row_index, r.prompt, r.metadata "
        "FROM groups g JOIN dataset_rows r USING (row_id)"
    )
    assert len({group["row_index"] for group in groups} - {None}) == 6
    for group in groups:
        text, metadata = group["text"].partition("user: ")[2], json.loads(group["metadata"])
        (message,) = json.loads(group["prompt"])["messages"]  # Without the default system prompt.
        assert (message["role"], message["content"]) == ("user", text)
        assert metadata.pop("dataset").endswith("rows.jsonl")  # ms-swift adds this column.
        assert metadata == {"solution": text[0], "task": f"size_{len(text)}"}
        assert group["slice"] == metadata["task"]


def test_token_values_align_with_their_tokens(run, model):
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    rollouts = run.rows("FROM rollouts JOIN groups USING (step, group_id)")
    assert len(rollouts) == 24
    for rollout in rollouts:
        tokens = run.table("tokens", rollout_id=rollout["rollout_id"])
        ids = tokens["token_id"].tolist()
        logits = reference(torch.tensor([rollout["prompt_token_ids"] + ids])).logits[0].detach()
        token_logps = logits.log_softmax(-1)[-len(ids) - 1 : -1][torch.arange(len(ids)), ids]
        assert list(tokens["logp_ref"]) == pytest.approx(token_logps.tolist(), abs=1e-4)


def test_recording_does_not_change_the_weights(run, command, tmp_path):
    commands.run(*command(WEIGHTED), cwd=tmp_path, **OFFLINE).check_returncode()
    weights = Path("out", "checkpoint-3", "model.safetensors")
    assert (tmp_path / weights).read_bytes() == (run.path.parent / weights).read_bytes()


def test_dropped_groups_overlong_responses_and_validation(train):
    run = train(
        "--reward_funcs letters --dynamic_sample true --max_resample_times 20 --overlong_filter "
        "true --split_dataset_ratio 0.125 --eval_steps 3 --per_device_eval_batch_size 4"
    )
    rollouts = run.table("rollouts")
    kept_rollouts = rollouts[rollouts["kept"]]
    zero_variance_rollouts = rollouts[rollouts["drop_reason"] == "zero_variance"]
    assert (
        len(kept_rollouts) == 24
        and (kept_rollouts.groupby("group_id")["reward"].nunique() == 2).all()
    )
    assert (
        len(zero_variance_rollouts)
        and (zero_variance_rollouts.groupby("group_id")["reward"].nunique() == 1).all()
    )
    assert list(kept_rollouts["trained_tokens"] == 0) == list(
        kept_rollouts["finish_reason"] == "length"
    )
    log = next(line for line in read_logged_metric(run, "logging.jsonl") if "eval_reward" in line)
    assert run.signals()["eval_reward"].to_dict() == {3: pytest.approx(log["eval_reward"])}
    assert not read_notes(run)
    for group in run.rows("FROM groups"):
        assert group["slice"] == f"size_{len(group['prompt'].partition('user: ')[2])}"
