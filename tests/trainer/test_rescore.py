"""Reward function signatures, and the `rescore` command."""

import asyncio
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from diagnosis import diagnose
from rollscope import Recorder
from rollscope_core import command_line
from store import Run
from tests.conftest import ROOT
from trainer.config.rollout_settings import RewardSettings
from trainer.tasks.reward_input import RewardInput
from trainer.tasks.rewards import RewardFunction
from workbench.cli import rescore_command
from workbench.cli.rescore_command import rescore_run

SAMPLES = [RewardInput("3 + 4?", text, "7", {}, "stop") for text in ("7", "8")]


def trl_plain(completions, solution, **kwargs):
    return [float(c == s) for c, s in zip(completions, solution, strict=True)]


def trl_chat(prompts, completions, answer, **kwargs):
    return [float(c[0]["content"] == a) for c, a in zip(completions, answer, strict=True)]


async def trl_async(completions, answer):
    return trl_plain(completions, answer)


def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "pred": solution_str}


def mended(response, answer):
    print("Rewards print.")
    return float(response.rstrip(".") == answer)


@pytest.mark.parametrize("function", [trl_plain, trl_chat, trl_async, verl])
def test_other_trainers_signatures(function):
    messages = [{"role": "user", "content": "3 + 4?"}] if function is trl_chat else None
    samples = [replace(sample, messages=messages) for sample in SAMPLES]
    assert [scored.reward for scored in RewardFunction(function, "f")(samples)] == [1, 0]


def test_async_calls_are_concurrent_bounded_and_time_out_separately():
    running, most = 0, 0

    async def reward(response):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await asyncio.sleep(60 if response == "8" else 0.01)
        running -= 1
        return 1

    function = RewardFunction(reward, "f", RewardSettings(concurrency=3, timeout_seconds=1))
    *fine, late = function(SAMPLES[:1] * 9 + SAMPLES[1:])

    assert (most, [scored.reward for scored in fine]) == (3, [1] * 9)
    assert (late.reward, late.error) == (None, "It timed out after 1 s.")


def test_documented_judge_against_server(monkeypatch):
    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            request_body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            verdict = "yes" if "Response: 7" in request_body["messages"][0]["content"] else "no"
            self.send_response(200 if self.path == "/v1/chat/completions" else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": verdict}}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("JUDGE_API_KEY", "unused")
        page, names = (ROOT / "docs/tasks.md").read_text(), {}
        exec(page.partition("## An LLM judge")[2].split("```")[1].removeprefix("python"), names)
        outcomes = RewardFunction(names["judge"], "judge")(SAMPLES)
        server.shutdown()
    assert [(scored.reward, scored.error) for scored in outcomes] == [(1, None), (0, None)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("rescore") / "run"
    groups = {"flat": {"7.": 0, "8": 0}, "mixed": {"7.": 0, "17": 1}, "sound": {"7": 1, "9": 0}}
    with Recorder(path) as recorder:
        batch = [
            {"prompt": prompt, "response": text, "answer": "7", "reward": reward}
            for prompt, group in groups.items()
            for text, reward in group.items()
        ]
        recorder.log_step(1, rollouts=batch)
    return path


def test_rescore_counts_changes_without_modifying_run(run, capsys):
    before = (run / "run.duckdb").read_bytes()
    assert (
        command_line.invoke_command(
            rescore_command.main, "rescore", [str(run), f"--reward={__file__}:mended", "--json"]
        )
        == 0
    )
    scored = json.loads(capsys.readouterr().out)

    assert scored["steps"] == [{"step": 1, "reward": pytest.approx(1 / 3), "new_reward": 0.5}]
    counts = {"raised": 2, "lowered": 1, "sign_changes": 2, "no_longer_flat": 1, "newly_flat": 0}
    assert scored.items() >= counts.items()
    assert [flip["text"] for flip in scored["flips"]] == ["7.", "7.", "17"]
    assert (run / "run.duckdb").read_bytes() == before


def test_reward_that_always_fails_is_error(run, capsys):
    assert (
        command_line.invoke_command(
            rescore_command.main, "rescore", [str(run), f"--reward={__file__}:broken"]
        )
        == 2
    )
    assert "failed on every rollout. The first: KeyError: 'tests'" in capsys.readouterr().err


def broken(row):
    return row["tests"]


def always_five(response):
    return 5


def always_one(response):
    return 1


def test_evaluation_uses_separate_reward(train):
    run = train(f"steps=1 data.holdout=2 eval.every_steps=1 eval.reward={__file__}:always_five")
    assert run.signals()["eval_reward"][1] == 5 != run.signals()["reward"][1]


def test_fork_with_new_reward_reports_no_reward_loss(train):
    parent = train(f"steps=8 checkpoint.every_steps=8 reward.function={__file__}:always_five")
    child = train.fork_run(parent, 8, f"steps=16 reward.function={__file__}:always_one")
    assert list(child.signals()["reward"]) == [5] * 8 + [1] * 8

    result = diagnose(child)
    assert result.outcome == "unknown" and "changed after step 8" in result.progress
    assert "reward-collapse" not in {finding.rule for finding in result.findings}
    assert "the reward is 5 in every step" in diagnose(child, through_step=8).progress


def is_text(completions):
    # This comment mentions "content".
    return [float(isinstance(completion, str)) for completion in completions]


@pytest.mark.parametrize(("is_chat", "expected"), [(False, 1), (True, 0)])
def test_trl_reward_gets_messages_only_for_conversational_data(train, is_chat, expected):
    run = train(f"steps=1 data.chat={is_chat} reward.function={__file__}:is_text")
    assert run.signals()["reward"][1] == expected
    assert rescore_run(run, RewardFunction(is_text, "f")).steps[0].new_reward == expected


def rescore_rewards(directory, groups, function):
    """`groups` has each prompt's responses with their recorded rewards."""
    rollouts = [
        {"prompt": prompt, "response": response, "reward": reward}
        for prompt, group in groups.items()
        for response, reward in group
    ]
    with Recorder(directory / "run") as recorder:
        recorder.log_step(1, rollouts=rollouts)
    return rescore_run(Run(directory / "run"), RewardFunction(function, "f"))


def test_rescore_compares_rewards_without_rescaling(tmp_path):
    groups = {"a": [("0", 0), ("1", 0), ("-1", 0)], "b": [("0", 0), ("1", 1)]}
    result = rescore_rewards(tmp_path, groups, lambda response: float(response))
    assert (result.raised, result.lowered) == (1, 1)
    assert [(flip.reward, flip.new_reward) for flip in result.flips] == [(0, 1), (0, -1)]
    assert (result.sign_changes, result.no_longer_zero, result.newly_zero) == (0, 2, 0)


def test_negated_reward_reverses_advantages_without_groups(tmp_path):
    groups = {
        prompt: [(str(reward), reward)] for prompt, reward in zip("abcd", (1, 2, 4, 5), strict=True)
    }
    assert rescore_rewards(tmp_path, groups, lambda response: -float(response)).sign_changes == 4


def test_unchanged_reward_still_rewards_a_spreading_behavior(tmp_path):
    """Too few groups are mixed for the advantage to be significant."""
    with Recorder(tmp_path / "run") as recorder:
        for step in range(1, 21):
            texts = [["" if step > 10 else "fine"] * 2] * 16 + [["", "fine"]] * (step == 10)
            rollouts = [
                {"prompt": str(index), "response": text, "reward": float(not text)}
                for index, group in enumerate(texts)
                for text in group
            ]
            recorder.log_step(step, rollouts=rollouts)
    result = rescore_run(
        Run(tmp_path / "run"), RewardFunction(lambda response: float(not response), "f")
    )
    assert [
        (behaviour.behaviour, behaviour.paid, behaviour.still_paid)
        for behaviour in result.behaviours
    ] == [("is empty", True, True)]
