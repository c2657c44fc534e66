"""The real trainer on the search task."""

import subprocess
import sys

import pytest
import torch
import transformers

from store import Run
from tests.trainer_harness import (
    GRPO,
    PPO,
    ROOT,
    assert_same_tensors,
    load_tensors,
    read_column,
    read_history,
)
from trainer.run import main
from workbench.cli import export_command


@pytest.mark.slow
def test_ppo_records_episodes_and_trains_only_generated_tokens(search, tmp_path):
    settings = "data.holdout=4 eval.before_training=true advantage.gamma=0.5"
    run = search(f"{PPO} {settings} reward.overlong_tokens=1")
    assert (
        read_column(run, "SELECT max(reward - score) FROM rollouts")[0] <= 1
    )  # The limit is a turn's.
    assert list(run.checkpoints()) == [0, 3]
    count_sql = "count(coalesce(logp_sampler, logp_old, logp_ref, value, advantage, kl_penalty))"
    by_role = run.rows(
        f"SELECT role, count(*) AS n, sum(trained::INT) AS trained, {count_sql} AS measured "
        "FROM tokens GROUP BY role ORDER BY role"
    )
    generated_row, observation_row = by_role
    assert generated_row["n"] == generated_row["trained"] == generated_row["measured"]
    assert (observation_row["role"], observation_row["trained"], observation_row["measured"]) == (
        "observation",
        0,
        0,
    )
    assert max(run.signals()["sampler_gap_abs"]) < 1e-4
    assert run.signals()["kl"][1] == pytest.approx(0, abs=1e-4)  # The warm-up is the reference.
    assert run.signals()["passage_recall"][1] > 0 and 0 in run.signals()["eval_exact_match"]
    assert read_column(run, "SELECT min(step) FROM rollouts") == [1]

    mismatched_turns = """
        SELECT count(*) FROM turns JOIN (
            SELECT rollout_id, turn, string_agg(text, '' ORDER BY position) AS written
            FROM tokens WHERE role = 'generated' AND text <> '<eos>' GROUP BY ALL
        ) USING (rollout_id, turn) WHERE written <> action"""
    assert read_column(run, mismatched_turns) == [0]
    searches = "SELECT DISTINCT rollout_id, turn FROM {} ORDER BY ALL"
    retrievals = run.rows(searches.format("retrievals WHERE seconds > 0 AND score IS NOT NULL"))
    assert retrievals and retrievals == run.rows(searches.format("turns WHERE outcome = 'search'"))

    # With lambda 1 a return is the next written token's, discounted once, across any passage.
    (worst,) = read_column(
        run,
        """SELECT max(abs(value_target + kl_penalty - 0.5 * next)) FROM (
               SELECT *, lead(value_target) OVER (PARTITION BY rollout_id ORDER BY position) AS next
               FROM tokens WHERE trained)""",
    )
    assert worst < 1e-5

    # The stored tokens are the exact context: a plain forward pass gives the same numbers.
    export_command.main(run.path, tmp_path / "warm", 0)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "warm")
    (rollout,) = read_column(run, "SELECT arg_max(rollout_id, turn) FROM turns WHERE step = 1")
    tokens = run.query(f"FROM tokens WHERE rollout_id = {rollout} ORDER BY position")
    (prompt,) = read_column(
        run, f"SELECT prompt_token_ids FROM groups WHERE group_id = {rollout // 4}"
    )
    logits = model(torch.tensor([prompt + tokens.token_id.tolist()])).logits[0]
    logp = logits[len(prompt) - 1 : -1].log_softmax(-1)[
        range(len(tokens)), tokens.token_id.tolist()
    ]
    expected = logp.detach().numpy()[tokens.trained]
    assert tokens.logp_old[tokens.trained].to_numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.long
def test_killed_server_stops_run_at_resumable_checkpoint(search, world, monkeypatch):
    settings = f"{GRPO} reward.function=tests.tiny_models:killing"
    uninterrupted_run = search(settings, "whole")
    serve = ["serve-retrieval", str(world / "index"), "--port", "0"]
    command = [sys.executable, "-c", "from workbench.cli import main; main()", *serve]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if "Listening" in line).split()[-1]
            monkeypatch.setenv("TINY_KILL", f"{server.pid}:{3 + 2}")  # In step 2's reward.
            out = search.directory / "run"
            fork = ["--fork", str(uninterrupted_run.path), "--step", "0", "--out", str(out)]
            assert main([*fork, f"retrieval.url={url}", "retrieval.retries=1"]) == 1
        finally:
            server.kill()
    run = Run(out)
    info = run.info()
    assert (info.status, info.last_step, list(run.checkpoints())) == ("stopped", 2, [0, 2])
    assert url in info.ending and "2 attempts" in info.ending and "--resume" in info.ending

    run = search.resume_run(run, "retrieval.url=null")
    assert read_history(run) == read_history(uninterrupted_run)
    assert_same_tensors(load_tensors(run), load_tensors(uninterrupted_run))


def test_questions_need_a_corpus(search, capsys):
    assert main(search.build_arguments("retrieval.index=null", "run")) == 2
    assert "retrieval.corpus" in capsys.readouterr().err
