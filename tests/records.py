"""Small hand-made records for tests of the store and of what reads it."""

import numpy as np

from rollscope.records import Attempt, Event, Group, Rollout, RunHeader, StepRecord, Update
from rollscope.signals.formulas import compute_signals
from store.write.writer import RunWriter


def make_rollout(rollout_id, reward=1.0, **fields):
    defaults = {
        "token_ids": np.array([5, 6, 7]),
        "roles": ["generated"] * 3,
        "loss_mask": np.array([True, True, True]),
        "finish_reason": "length",
        "policy_version": 0,
        "response": " a b c",
        "token_texts": [" a", " b", " c"],
        "logp_sampler": np.array([-1.0, -2.0, -3.0]),
        "logp_old": np.array([-1.0, -2.0, -3.0]),
        "logp_ref": np.array([-1.5, -2.0, -4.0]),
    }
    return Rollout(rollout_id, reward=reward, **(defaults | fields))


def make_group(group_id, rewards, **fields):
    rollouts = [make_rollout(100 * group_id + i, r, **fields) for i, r in enumerate(rewards)]
    return Group(group_id, f"p{group_id}", "prompt", [1, 2], rollouts)


def make_step(step, reward=1.0):
    return StepRecord(
        step,
        groups=[make_group(step, [reward, 0.0])],
        updates=[Update(0, "policy", 0.5, 2.0, 1e-4, layer_norms={"layer.0": 2.0})],
        signals={"reward": reward / 2},
        metrics={"reward": reward / 2},
        timings={"generate": 0.1},
    )


def start_run(path, config=None):
    writer = RunWriter(path)
    writer.create_run(RunHeader(path.name, config or {}), Attempt(0, config or {}))
    return writer


def add_signals(record):
    """Add the signals derived from `record`, as a trainer or a recorder does on commit."""
    record.signals = compute_signals(record) | record.signals
    return record


def write_run(path, records, config=None):
    with start_run(path, config) as writer:
        for record in records:
            writer.commit_steps(record)
        writer.commit_event(Event("finish", "Finished."))
    return path
