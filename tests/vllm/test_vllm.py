"""Training through the real engine, in the trainer's process and in servers."""

import sys
import time

import httpx
import psutil
import pytest
import transformers

from store import Run
from tests import tiny_models
from tests.trainer_harness import GRPO, PPO, TrainerHarness, read_column, read_history
from tests.vllm.conftest import run_server
from trainer.config.rollout_settings import VllmSettings
from trainer.inference.vllm.messages import CompletionJob, TokenizedPrompt, WeightsVersion
from trainer.inference.vllm.remote import RemoteBackend
from trainer.run import main
from trainer.web.client import ServiceError
from trainer.web.tokens import build_bearer_header, derive_local_token

IN_SYNC = 1e-4
"""Mean gap per token in float32. One update at the tests' rate moves it by over 100 times this."""
MODES = {"in-process": "", "server": "vllm.urls=[{}]"}


def assert_in_sync(run, steps, tolerance=IN_SYNC):
    gap_query = "SELECT value FROM signals WHERE name = 'sampler_gap_abs' AND NOT inherited"
    gaps = read_column(run, gap_query)
    assert len(gaps) == steps and max(gaps) < tolerance
    assert run.signals()["kl_k2"].iloc[-1] > 100 * IN_SYNC  # The weights did move.
    assert read_column(run, "SELECT max(step - 1 - policy_version) FROM rollouts") == [0]
    assert not read_column(run, "SELECT message FROM events WHERE phase = 'sync'")


@pytest.mark.parametrize("mode", MODES)
def test_grpo_stays_in_sync_through_a_kill_a_resume_and_a_fork(vllm, server, mode):
    settings = f"{GRPO} {MODES[mode].format(server)} steps=5 checkpoint.every_steps=2"
    settings += " reward.function=tests.tiny_models:signalling"
    run = vllm(settings, exit_code=-9, TINY_SIGNAL="SIGKILL:4")
    assert_in_sync(vllm.run_with_arguments(["--resume", run.path], run.path), 5)
    child = vllm.directory / "child"
    assert_in_sync(
        vllm.run_with_arguments(["--fork", run.path, "--step", "2", "--out", child], child), 3
    )


@pytest.mark.parametrize("mode", MODES)
def test_ppo_with_lora_and_a_temperature_stays_in_sync(vllm, server, mode):
    settings = f"{PPO} model.lora.rank=4 model.lora.targets=[q_proj,down_proj] optimizer.lr=0.01"
    settings += " sampling.temperature=0.7 data.holdout=4 eval.every_steps=2 eval.temperature=0"
    assert_in_sync(vllm(f"{settings} {MODES[mode].format(server)}"), 4)


@pytest.mark.parametrize("mode", MODES)
def test_skipped_sync_is_detected_at_low_learning_rate(vllm, server, mode):
    settings = f"{GRPO} optimizer.lr=1e-6 faults.skip_sync_at_step=2 model.dtype=bfloat16"
    run = vllm(f"{settings} {MODES[mode].format(server)}")
    (caught,) = run.rows("SELECT step, message FROM events WHERE phase = 'sync' AND step > 0")
    assert caught["step"] == 2 and "checksums" in caught["message"]


def test_missing_syncs_cause_logprob_mismatch(vllm, server):
    run = TrainerHarness.__call__(
        vllm, f"{GRPO} sampling.backend=vllm vllm.urls=[{server}] faults.frozen_sampler=true"
    )
    gaps = run.signals()["sampler_gap_abs"]
    assert gaps[1] < IN_SYNC and gaps[2] > 100 * IN_SYNC


def test_truncated_sampling_is_recorded_as_processed(vllm, server):
    settings = "sampling.top_k=1 sampling.min_new_tokens=3 steps=1"
    transformers_run = TrainerHarness.__call__(vllm, f"{GRPO} {settings}", "transformers")
    run = TrainerHarness.__call__(
        vllm, f"{GRPO} {settings} sampling.backend=vllm vllm.urls=[{server}]"
    )
    tokens = "SELECT token_id, logp_sampler FROM tokens ORDER BY rollout_id, position"
    assert run.rows(tokens) == transformers_run.rows(tokens)


def test_stop_strings_match_transformers_engine(vllm, server):
    settings = f"{GRPO} sampling.top_k=1 steps=1"
    text = max(
        read_column(TrainerHarness.__call__(vllm, settings), "SELECT response FROM rollouts"),
        key=len,
    )
    settings += f' sampling.stop_strings=["{text.split()[0][1:3]}","zz"]'
    transformers_run = TrainerHarness.__call__(vllm, settings, "transformers")
    run = TrainerHarness.__call__(
        vllm, f"{settings} sampling.backend=vllm vllm.urls=[{server}]", "vllm"
    )
    sql = "SELECT response, finish_reason FROM rollouts ORDER BY rollout_id"
    assert run.rows(sql) == transformers_run.rows(sql) and text not in read_column(run, sql)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_vision_tower_is_excluded_from_sync(vllm, model, family):
    pytest.importorskip("torchvision", reason="vLLM imports it for any model with a vision tower")
    text = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.05}
    text |= {"vocab_size": transformers.AutoConfig.from_pretrained(model).vocab_size}
    text |= {"max_position_embeddings": 256, "eos_token_id": tiny_models.EOS}
    vision = {"hidden_size": 32, "intermediate_size": 32}
    if family == "gemma3":
        vision |= {"num_hidden_layers": 3, "num_attention_heads": 1, "image_size": 224}
    else:
        vision |= {"depth": 3, "num_heads": 1, "out_hidden_size": 128}
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [3, 3, 2]}}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    directory = vllm.directory / "seeing"
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    run = vllm(f"{GRPO} model.name={directory} model.dtype=bfloat16")
    assert_in_sync(run, 4, tolerance=0.03)


def test_timed_out_request_does_not_block_next_sync(server):
    backend = RemoteBackend(server, VllmSettings(timeout_seconds=0.3, retries=0))
    patient = RemoteBackend(server, VllmSettings())
    stamp = WeightsVersion(owner="1" * 32, version=0)
    patient.load_staged(0, stamp)
    length = backend.description.context_length - 1
    prompts = [TokenizedPrompt(token_ids=[3], max_tokens=length, seed=seed) for seed in range(3000)]
    options = {"temperature": 1, "top_k": 0, "top_p": 1, "stop_token_ids": [], "stop_texts": []}
    with pytest.raises(ServiceError, match="did not respond"):
        backend.generate(
            CompletionJob(owner=stamp.owner, prompts=prompts, min_tokens=length, **options)
        )
    # A load waits for all that is under way, which would be many minutes of tokens.
    assert RemoteBackend(server, VllmSettings(timeout_seconds=90, retries=0)).load_staged(0, stamp)


def test_asynchronous_runs_keep_their_bound(vllm, server):
    def run_training(settings, name):
        return TrainerHarness.__call__(
            vllm, f"sampling.backend=vllm vllm.urls=[{server}] {settings}", name
        )

    on = f"{GRPO} asynchronous.enabled=true"
    assert read_history(run_training(f"{on} asynchronous.max_staleness=0", "0")) == read_history(
        run_training(GRPO, "sync")
    )
    run = run_training(f"{on} asynchronous.max_staleness=2 steps=8", "2")
    assert 0 < max(run.signals()["staleness"]) <= 2
    assert read_column(run, "SELECT count(*) FROM rollouts WHERE kept") == [8 * 16]


def test_started_servers_share_the_work_and_end_with_a_killed_trainer(vllm):
    settings = f"{GRPO} vllm.servers=2 reward.function=tests.tiny_models:signalling"
    assert_in_sync(vllm(settings, exit_code=-9, TINY_SIGNAL="SIGKILL:4"), 3)

    def find_remaining_processes():
        commands = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
        return [text for text in commands if "--end-with-stdin" in text and str(vllm.model) in text]

    for _ in range(300):
        time.sleep(0.1 * bool(find_remaining_processes()))
    assert not find_remaining_processes()


def test_tensor_parallel_shards_add_up(vllm):
    assert_in_sync(vllm(f"{GRPO} vllm.tensor_parallel=2"), 4)


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("in-process", "parallel.strategy=fsdp"),
        ("server", "parallel.strategy=ddp"),
        ("server", "parallel.strategy=fsdp model.lora.rank=3 optimizer.lr=0.01"),
    ],
)
def test_two_training_processes(vllm, server, mode, settings):
    launcher = (sys.executable, "-m", "torch.distributed.run", "--standalone")
    launcher += ("--local-addr=127.0.0.1", "--nproc-per-node=2")
    settings = f"{GRPO} {settings} {MODES[mode].format(server)}"
    run = vllm(settings, launcher=launcher, ACCELERATE_USE_CPU="1")
    assert_in_sync(run, 4)
    assert read_column(run, "SELECT DISTINCT rank FROM rollouts ORDER BY 1") == [0, 1]


def test_killed_server_stops_run_at_resumable_checkpoint(vllm, model, server):
    with run_server(model) as (process, url):
        settings = (
            f"{GRPO} vllm.urls=[{url}] vllm.retries=2 reward.function=tests.tiny_models:killing"
        )
        run = vllm(settings, exit_code=1, TINY_KILL=f"{process.pid}:2")
    info = run.info()
    assert (info.status, info.last_step, list(run.checkpoints())) == ("stopped", 2, [2])
    assert url in info.ending and "3 attempts" in info.ending
    assert main(["--resume", str(run.path), f"vllm.urls=[{server}]"]) == 0
    assert_in_sync(Run(run.path), 4)


def test_server_rejects_other_clients(vllm, server, tiny_model, capsys):
    job = {"owner": "0" * 32, "prompts": [], "temperature": 1, "top_k": 0, "top_p": 1}
    job |= {"min_tokens": 0, "stop_token_ids": [], "stop_texts": []}
    assert httpx.get(f"{server}/engine", trust_env=False).status_code == 401
    owner = build_bearer_header(derive_local_token(httpx.URL(server).port))
    with httpx.Client(base_url=server, headers=owner, trust_env=False) as client:
        assert client.post("/generate", json=job).status_code == 409
        assert client.post("/generate", content=b"{").status_code == 400
        assert client.get("/engine", headers={"origin": "http://localhost"}).status_code == 403
    settings = f"sampling.backend=vllm vllm.urls=[{server}] model.name={tiny_model}"
    assert main(vllm.build_arguments(settings, "run")) == 2
    assert "architecture differs" in capsys.readouterr().err
