"""Scripted runs for tests of the workbench."""

import math

import numpy as np

from rollscope.records import Attempt, Event, Group, RunHeader, SavedCheckpoint, StepRecord, Update
from store.write.writer import RunWriter
from tests.records import make_rollout
from trainer.config import resolve_config

MARKUP = "<img src=x onerror=alert(1)> **2*3*4** [red]a[/red] \x1b[31m"
STEPS, ONSET = 30, 16


def make_config(*overrides):
    return resolve_config(
        "sentiment-grpo", [f"steps={STEPS}", "optimizer.lr=2e-4", "kl.coef=0.05", *overrides]
    ).config.to_dict()


def make_scripted_rollout(step, index, drift):
    """Return three generated tokens, then two padding tokens whose KL is -`drift` each."""
    logp = np.array([-1.0, -2.0 - index / 10, -0.5, -3.0 - drift, -3.0 - drift])
    return make_rollout(
        100 * step + index,
        reward=float(index),
        token_ids=np.arange(5),
        token_texts=[" good", MARKUP, ".", "<|endoftext|>", "<|endoftext|>"],
        response=f" good{MARKUP}." + " needle" * (index == 2),
        roles=["generated"] * 3 + ["padding"] * 2,
        loss_mask=np.ones(5, bool),
        finish_reason="stop",
        logp_old=logp,
        logp_sampler=np.array([*logp[:3], 0.0, 0.0]),
        logp_ref=np.array([-1.5, -2.5, -0.5, -3.0, -3.0]),
        entropy=np.array([2.0, 3.0, math.nan, 1.0, 1.0]),
        advantage=np.full(5, index - 1.5),
        reward_components={MARKUP: 0.25},
    )


def make_step_record(path, step, failing):
    drift = max(0, step - ONSET + 1) * 3.0 * failing
    groups = [
        Group(10 * step + g, f"p{g}", f"Prompt {g} {MARKUP}", [1], members)
        for g in range(3)
        if (members := [make_scripted_rollout(step, 2 * g + i, drift) for i in range(2)])
    ]
    groups[2].mark_dropped("surplus")
    signals = {
        "reward": step / 10,
        "kl": 0.75 - 2 * drift,
        "kl_stderr": 0.05,
        "sampler_gap": 6 + 2 * drift,
        "grad_norm": 1 + math.sin(step) / 10,
        "entropy": math.nan if step == 3 else 2.0,
        "zero_advantage_fraction": 0.0,
        MARKUP: 1.0,
    }
    record = StepRecord(step, groups, signals=signals, timings={"generate": 0.2, MARKUP: 0.1})
    record.updates = [Update(0, "policy", 0.5, signals["grad_norm"], 1e-4)]
    if step % 10 == 0:
        (path / "checkpoints" / f"step-{step}").mkdir(parents=True)
        record.checkpoint = SavedCheckpoint(f"checkpoints/step-{step}", 1, "schedule")
        record.eval_groups = [
            Group(10 * step + 9, "held", "Held", [1], [make_scripted_rollout(step, 9, 0)])
        ]
    return record


def write_scripted_run(path, steps=range(1, STEPS + 1), failing=False, ending="finish", **header):
    settings = header.pop("config", None) or make_config()
    reason = header.pop("stop_reason", None)
    with RunWriter(path) as writer:
        attempt = Attempt(header.get("fork_step", 0), settings, versions={"python": "3.11"})
        run_id = writer.create_run(RunHeader(path.name, settings, **header), attempt)
        for step in steps:
            writer.commit_steps(make_step_record(path, step, failing))
        if ending:
            details = (
                {"traceback": MARKUP} if ending == "exception" else reason and {"reason": reason}
            )
            writer.commit_event(Event(ending, f"Ended. {MARKUP}", phase="update", details=details))
    return run_id


def write_scripted_runs(root):
    # Gives the suggested fix a setting to change.
    faulty_config = make_config("faults.score_padding_after_eos=true")
    parent = write_scripted_run(root / "failing", failing=True, config=faulty_config)
    write_scripted_run(
        root / "fixed",
        range(11, STEPS + 1),
        parent_run_id=parent,
        parent_name="failing",
        fork_step=10,
        changes={"kl.coef": [0.5, 0.05]},
        inherited_signals=[{"step": s, "name": "reward", "value": s / 10} for s in range(1, 11)],
    )
    write_scripted_run(root / "crashed", range(1, 13), ending="exception")
    write_scripted_run(root / "empty", (), ending=None)
    write_scripted_run(
        root / "custom-code", (1,), config=make_config("reward.function=theirs:score")
    )
    (root / "damaged").mkdir()
    (root / "damaged" / "run.duckdb").write_bytes(b"not a database" * 1000)
    return root
