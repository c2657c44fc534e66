"""The same rollouts give the same signals, whichever way they reach a store."""

import json

import pytest

from rollscope import Recorder
from rollscope.rollout_parser import TOKEN_METRIC_FIELDS
from store import Run
from workbench.cli.import_command import build_import_options
from workbench.importers.pipeline import import_run

_LISTS = {"tokens": "text", "token_ids": "token_id", "roles": "role", "trained": "trained"}
_LISTS |= {name: name for name in TOKEN_METRIC_FIELDS if name != "value"}
_AGGREGATES = ", ".join(f"list({c} ORDER BY position) AS {n}" for n, c in _LISTS.items())
_ROLLOUTS = f"""
    SELECT * EXCLUDE rollout_id FROM (
        SELECT step, rollout_id, group_id, prompt, response, reward, kept, finish_reason,
               policy_version FROM rollouts)
    JOIN (SELECT rollout_id, {_AGGREGATES} FROM tokens GROUP BY ALL) USING (rollout_id)
    ORDER BY rollout_id"""
FROM_ROLLOUTS = (
    *("reward", "reward_std", "reward_min", "reward_max", "reward_kept", "group_reward_std"),
    *("zero_advantage_fraction", "kept_fraction", "response_length", "truncated_fraction"),
    *("kl", "kl_k2", "kl_k3", "kl_stderr", "entropy", "sampler_gap", "sampler_gap_abs"),
    *("advantage_max", "staleness"),
)


def test_trainer_recorder_and_import_agree(train, tmp_path):
    trained = train("steps=2 kl.coef=0.05 sampling.top_k=5 faults.score_padding_after_eos=true")
    rows = trained.rows(_ROLLOUTS)
    (tmp_path / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    import_run([tmp_path / "rollouts.jsonl"], tmp_path / "imported", build_import_options())
    with Recorder(tmp_path / "recorded") as recorder:
        for step in (1, 2):
            step_rows = [
                {n: v for n, v in r.items() if n != "step"} for r in rows if r["step"] == step
            ]
            timings = trained.table("timings", step=step).set_index("phase").seconds.to_dict()
            recorder.log_step(step, rollouts=step_rows, timings=timings)
    expected = trained.curves().loc[1:]

    assert any("padding" in row["roles"] for row in rows)
    for name, more in (("imported", ()), ("recorded", ("step_seconds", "rollout_seconds"))):
        actual = Run(tmp_path / name).curves()
        for signal in (*FROM_ROLLOUTS, *more):
            expected_values = pytest.approx(expected[signal].tolist(), rel=1e-6, abs=1e-7)
            assert actual[signal].tolist() == expected_values, (name, signal)
