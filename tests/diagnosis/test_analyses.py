"""The analyses behind findings, and the rules' behavior when evidence is missing."""

import shutil
import time
from dataclasses import replace

import duckdb
import pytest

from diagnosis import diagnose
from diagnosis.analyses.gradient import suggested_clip
from diagnosis.analyses.groups import flat_groups, pass_rates, preview_filter
from diagnosis.analyses.kl import kl_parts
from diagnosis.analyses.time import slowdown_parts, time_parts
from diagnosis.evidence import Evidence
from rollscope.records import Attempt, RetrievedPassage, StepRecord, Turn
from store import Run
from store.read import liveness
from store.write.writer import RunWriter
from tests.diagnosis.signals import get_finding
from tests.records import add_signals, make_group, start_run, write_run
from tests.trainer_harness import ROOT, read_column
from trainer.config.rollout_settings import FilterSettings

SAMPLES = ROOT / "sample_runs"
DETAILS = "tokens rollouts groups updates grad_norms timings retrievals reward_components"
FAMILIES = ["negative-kl", "starvation", "gradient-blowup"]


@pytest.mark.parametrize("by", ["role", "position", "token", "rollout"])
def test_kl_parts_sum_to_the_recorded_kl(by):
    evidence = Evidence(Run(SAMPLES / "negative-kl"))
    components = kl_parts(evidence, by).groupby("step")
    assert components.size().min() > 1
    for name in ("kl", "sampler_gap"):
        assert components[name].sum().tolist() == pytest.approx(
            evidence.get_signal(name).tolist(), abs=1e-6
        )


@pytest.mark.parametrize("sample", ["starvation", "sentiment-ppo"])
def test_time_parts_sum_to_the_step(sample):
    evidence = Evidence(Run(SAMPLES / sample))
    components, total = time_parts(evidence), evidence.get_signal("step_seconds")
    assert components.sum(axis=1).tolist() == pytest.approx(total.tolist())
    assert (components >= 0).all(axis=None) and components["discarded"].any() == (
        sample == "starvation"
    )
    rise = total.loc[15:].mean() - total.loc[:14].mean()
    assert sum(slowdown_parts(evidence, 15, 99).values()) == pytest.approx(rise)


@pytest.mark.parametrize(
    ("timings", "length", "cause"),
    [
        ({"tools": 30}, 100, "retrieval"),
        ({"wait": 90}, 100, "queueing"),
        ({"generate": 24, "update": 12}, 300, "longer-outputs"),
        ({"generate": 90}, 100, None),
    ],
)
def test_slowdown_is_attributed_to_its_largest_part(tmp_path, timings, length, cause):
    baseline = {"generate": 8, "tools": 0.5, "update": 4}
    records = [
        StepRecord(step, timings=baseline, signals={"response_length": 100})
        if step < 6
        else StepRecord(step, timings=baseline | timings, signals={"response_length": length})
        for step in range(1, 11)
    ]
    finding = get_finding(Run(write_run(tmp_path / "run", map(add_signals, records))), "slowdown")
    assert (finding.severity, finding.onset_step, finding.cause) == ("warning", 6, cause)


def test_zero_variance_groups_are_classified(tmp_path):
    missed = [
        Turn(
            "q",
            "search",
            3,
            0,
            0.1,
            retrievals=[RetrievedPassage("q", 1, "p", 1, 0, "", "", False)],
        )
    ]
    rewards = [[0, 1], [1, 1], [0, 0], [0, 0], [0, 0]]
    groups = [make_group(number, pair) for number, pair in enumerate(rewards)]
    groups[2].rollouts[0].response = "another"
    groups[3].answer = "a b c"
    groups += [make_group(5, [0, 0], turns=missed), make_group(6, [None] * 2, reward_error="down")]
    evidence = Evidence(Run(write_run(tmp_path / "run", [StepRecord(1, groups)])))
    assert flat_groups(evidence).set_index("kind")["groups"].to_dict() == {
        "prompts-solved": 1,
        "prompts-too-hard": 1,
        "reward-broken": 2,
        "no-diversity": 1,
        "retrieval-miss": 1,
    }
    assert pass_rates(evidence)["pass_rate"].tolist() == [0.5, 1, 0, 0, 0, 0]


def test_preview_agrees_with_filter_that_ran():
    run = Run(SAMPLES / "starvation")
    useful = "SELECT count(*) FILTER (drop_reason IS DISTINCT FROM 'zero_variance') FROM groups"
    preview = preview_filter(Evidence(run), FilterSettings(strategy="zero_variance"))
    kept_values = read_column(run, f"{useful} WHERE refill_round = 0 GROUP BY step ORDER BY step")
    assert preview["kept_groups"].tolist() == kept_values
    top = preview_filter(Evidence(run), FilterSettings(strategy="top_k_abs", value=2))
    assert set(top["kept_rollouts"]) == {8}


def test_suggested_clip_ignores_blowup():
    evidence = Evidence(Run(SAMPLES / "gradient-blowup"))
    norms = evidence.get_signal("grad_norm")
    assert norms.iloc[:5].median() < suggested_clip(evidence) < 3 * norms.iloc[:5].median()


def copy_without_tables(sample, tables, directory):
    path = shutil.copytree(SAMPLES / sample, directory / sample)
    with duckdb.connect(path / "run.duckdb") as db:
        for table in tables.split():
            db.execute(f"DELETE FROM raw.{table}")
    return Run(path)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tables", ["tokens", DETAILS, "metrics"])
def test_rules_fall_back_to_remaining_tables(tmp_path, family, tables):
    expected = get_finding(Run(SAMPLES / family), family)
    partial_finding = get_finding(copy_without_tables(family, tables, tmp_path), family)
    assert (
        partial_finding.severity != "info"
        and abs(partial_finding.onset_step - expected.onset_step) <= 2
    )
    assert partial_finding.cause in (expected.cause, None)


def test_no_metric_rule_passes_without_data(tmp_path):
    result = diagnose(copy_without_tables("negative-kl", f"{DETAILS} signals", tmp_path))
    inapplicable = [skipped_rule.rule for skipped_rule in result.not_applicable]
    assert (result.findings, result.clear) == ([], [*inapplicable, "crash", "missing-steps"])
    assert inapplicable == ["starvation"]
    assert result.headline.startswith("Nothing could be checked")


def test_jump_after_restart_is_attributed_to_restart(tmp_path):
    path, before = tmp_path / "run", {"loss": {"aggregation": "token_mean"}}
    write_run(path, [StepRecord(s, signals={"grad_norm": 0.2}) for s in range(1, 9)], before)
    with RunWriter(path) as writer:
        after = {"loss": {"aggregation": "sequence_sum"}, "faults": {"loss_scale": 9}}
        writer.resume_run(Attempt(8, after))
        for step in range(9, 15):
            writer.commit_steps(StepRecord(step, signals={"grad_norm": 1.6}))
    finding = get_finding(Run(path), "gradient-blowup")
    assert (finding.cause, finding.restart_step) == ("loss-scale-change", 8)
    assert finding.remedies[0].overrides == {"loss.aggregation": "token_mean"}
    assert "faults" not in str(finding)


@pytest.mark.parametrize(
    ("activity", "expected"),
    [
        ({"rejected": 40}, ("warning", "batch-not-filling")),
        ({"rejected": 9, "step_started": -60}, ("critical", "batch-not-filling")),
        ({"phase": "tools", "phase_started": -60, "step_started": -61}, ("critical", "tools")),
        ({"phase": "evaluate", "phase_started": -60, "step_started": -61}, None),
        ({"rejected": 9}, None),
    ],
)
def test_open_step_is_explained(tmp_path, monkeypatch, activity, expected):
    with start_run(tmp_path / "run", {"batch": {"groups": 8}}) as writer:
        writer.commit_steps(StepRecord(1, signals={"step_seconds": 2.0}))
        writer.set_counts(2, accepted=1, rejected=0, running=8)
        now, run = time.time(), Run(writer.path)
        changes = {k: now + v if k.endswith("started") else v for k, v in activity.items()}
        started = {"phase": "generate", "step_started": now, "phase_started": now}
        started |= {"step": 2, "accepted": 1}
        open_heartbeat = replace(liveness.read_live_heartbeat(writer.path), **started | changes)
        monkeypatch.setattr(run, "get_heartbeat", lambda: open_heartbeat)
        finding = get_finding(run, "stall")
    assert (finding and (finding.severity, finding.cause)) == expected
