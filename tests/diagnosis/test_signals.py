"""Every rule on bare signals."""

import math
from functools import partial

import pytest

from diagnosis import RULES, Thresholds, diagnose
from rollscope import InputError
from tests.diagnosis.signals import SignalRun, get_finding, make_curve
from tests.records import write_run

NAN = math.nan
RISING = make_curve((40, 0.3, 0.8))
FAILURES = {
    "negative per token": (
        {"kl_token": make_curve((9, 0.01), (9, -0.2, -3))},
        "negative-kl",
        None,
        10,
    ),
    "no advantages": ({"advantage_max": [2] * 9 + [0] * 20}, "starvation", None, 10),
    "first batch never fills": ({"refill_rounds": [10]}, "starvation", None, 1),
    "flat only before the filter": (
        {"zero_advantage_fraction": [0] * 20, "refill_rounds": [2] * 10 + [8] * 10},
        *("starvation", None, 11),
    ),
    "solved": (
        {"zero_advantage_fraction": [0.2] * 9 + [0.95] * 9, "reward": [0.5] * 9 + [0.98] * 9}
        | {"reward_min": [0] * 18, "reward_max": [1] * 18},
        *("starvation", "prompts-solved", 10),
    ),
    "dead reward": (
        {"reward": [*make_curve((9, 0.5)), *[0] * 12], "reward_std": [0.5] * 9 + [0] * 12}
        | {"response_length": make_curve((21, 300))},
        *("starvation", "reward-broken", 10),
    ),
    "spike": ({"grad_norm": make_curve((20, 1), (1, 50), (5, 1))}, "gradient-blowup", None, 21),
    "ramp": ({"grad_norm": [1.05**step for step in range(80)]}, "gradient-blowup", None, 27),
    "huge": ({"grad_norm": make_curve((6, 2e9))}, "gradient-blowup", None, 1),
    "level shift": (
        {"grad_norm": make_curve((20, 0.3), (10, 2)), "entropy": make_curve((30, 1))},
        *("gradient-blowup", "loss-scale-change", 21),
    ),
    "critic": (
        {
            "critic_grad_norm": make_curve((9, 1), (1, 500)),
            "value_loss": make_curve((9, 1), (1, 900)),
        },
        *("gradient-blowup", "value-loss", 10),
    ),
    "nan": ({"grad_norm": [1, 1, NAN, 1], "loss": [1, 1, 1, 1]}, "non-finite", "gradient", 3),
    "nan critic": ({"value_loss": [1, math.inf, NAN]}, "non-finite", "critic", 2),
    "zero gradient": (
        {"grad_norm": [0] * 8, "group_reward_std": [0.4] * 8},
        *("no-update", "zero-gradient", 1),
    ),
    "policy loss": (
        {"policy_loss": make_curve((9, 0.003), (1, 4e4), (5, 0.003))},
        *("loss-spike", "importance-ratio", 10),
    ),
    "kl spike": (
        {"kl_token": make_curve((9, 0.01), (1, 500), (5, 0.01))},
        "loss-spike",
        "kl-term",
        10,
    ),
    "runaway": ({"kl_token": make_curve((10, 0.01), (10, 3, 9))}, "kl-runaway", None, 11),
    "wrong reference": ({"kl_token": make_curve((12, 0.4))}, "kl-runaway", "wrong-reference", 1),
    "collapse": ({"entropy": make_curve((10, 2), (10, 0.05))}, "entropy-collapse", None, 11),
    "explosion": ({"entropy": make_curve((10, 0.4), (10, 3, 8))}, "entropy-explosion", None, 11),
    "reward": ({"reward": make_curve((20, 0.2, 0.6), (10, 0.02))}, "reward-collapse", None, 21),
    "negative reward": ({"reward": make_curve((20, -2), (10, -5))}, "reward-collapse", None, 21),
    "traded": (
        {"reward": RISING, "reward__accuracy": make_curve((15, 0.2), (25, 0.01))},
        *("reward-component", "traded-away", 16),
    ),
    "stuck": ({"reward": RISING, "reward__accuracy": [0] * 40}, "reward-component", "stuck", 1),
    "shorter": (
        {"response_length": make_curve((9, 400), (9, 30))},
        "length-drift",
        "shrinking",
        10,
    ),
    "longer": ({"response_length": make_curve((9, 100), (9, 900))}, "length-drift", "growing", 10),
    "cut off": (
        {"truncated_fraction": make_curve((9, 0.02), (9, 0.8))},
        "length-drift",
        "truncation",
        10,
    ),
    "never synced": (
        {"sampler_gap_abs": make_curve((1, 0.01), (9, 0.2, 0.8))},
        *("sampler-mismatch", "stale-sampler", 2),
    ),
    "other probabilities": (
        {"sampler_probability_gap": make_curve((5, 0.003), (9, 0.1))},
        *("sampler-mismatch", "stale-sampler", 6),
    ),
    "held out only": (
        {"reward": RISING, "eval_reward": make_curve((20, 0.6), (20, 0.2))},
        *("overfitting", None, 21),
    ),
    "slower": ({"step_seconds": make_curve((12, 60), (8, 400))}, "slowdown", None, 13),
    "hung once": ({"step_seconds": make_curve((12, 60), (1, 9000), (4, 60))}, "stall", None, 13),
}
HEALTHY = {
    "noisy dips": {"kl": [0, 1, -2, -2, -2, 1], "kl_stderr": [1, 1, 3, 3, 3, 1]},
    "steps with no gradient": {"grad_norm": [1, 0, 0, 1, 0, 2, 1, 3]},
    "one modest spike": {"grad_norm": make_curve((20, 1), (1, 12), (5, 1))},
    "validation steps": {"step_seconds": [60, 60, 60, 60, 200] * 6},
    "a noisy reward": {"reward": make_curve((200, 0.3, 0.6), noise=0.6)},
    "longer and better": {"reward": RISING, "response_length": make_curve((40, 200, 1500))},
    "distillation": {"kl_token": make_curve((40, 0.5, 0.4), noise=0.01)},
    "half precision": {
        "sampler_gap_abs": make_curve((20, 0.05)),
        "importance_weight": make_curve((20, 0.9)),
    },
    "an unearned bonus": {"reward": RISING, "reward__strict_format": [0] * 40},
    "one group a step": {"group_reward_std": [1, 0, 0, 0, 0, 0, 1, 1, 0, 1, 1] * 5},
    "a few hard questions": {"reward": RISING, "eval_reward": [0.1, 0.13, 0.1, 0.03, 0.03] * 8},
    "harder prompts": {
        "reward": make_curve((20, 0.9), (10, 0.3)),
        "eval_reward": make_curve((30, 0.9)),
    },
}


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    return partial(SignalRun, write_run(tmp_path_factory.mktemp("logged") / "run", []))


@pytest.mark.parametrize("case", FAILURES)
def test_failure_is_detected_with_its_onset(logged, case):
    series, rule, cause, onset = FAILURES[case]
    first = diagnose(logged(**series)).problems[0]
    assert (first.rule, first.cause, first.onset_step) == (rule, cause, onset)


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_shape_raises_no_warning(logged, case):
    assert diagnose(logged(**HEALTHY[case])).problems == []


def test_absent_signals_are_never_clear(logged):
    result = diagnose(logged(lr=[1.0] * 20))
    assert result.clear == ["crash", "missing-steps"]
    assert len(result.not_assessable) == len(RULES) - 2
    assert result.headline.startswith("Nothing could be checked")


def test_consequences_are_grouped_under_the_earliest_cause(logged):
    run = logged(
        steps=range(10, 610, 10),
        reward=make_curve((40, 0.5), (20, 0.01)),
        entropy=make_curve((39, 0.4), (21, 6)),
        step_seconds=make_curve((10, 60), (8, 400), (42, 60)),
        grad_norm=make_curve((50, 1), (10, NAN)),
    )
    assert [(f.rule, f.onset_step, f.follows) for f in diagnose(run).problems] == [
        ("entropy-explosion", 400, None),
        ("reward-collapse", 410, "entropy-explosion"),
        ("non-finite", 510, "entropy-explosion"),
        ("gradient-blowup", 510, "entropy-explosion"),
    ]
    assert diagnose(run, through_step=100).problems == []


def test_zero_importance_weights_follow_from_the_mismatch(logged):
    run = logged(importance_weight=[0.98, 0.1, 0.01, 1e-3, 1e-4, 1e-5])
    actual = [(f.rule, f.follows) for f in diagnose(run).problems]
    assert actual == [("sampler-mismatch", None), ("no-update", "sampler-mismatch")]


def test_zero_variance_groups_explain_a_zero_gradient(logged):
    result = diagnose(logged(grad_norm=[0] * 9, zero_advantage_fraction=[1] * 9))
    assert [f.rule for f in result.findings] == ["starvation"] and "no-update" in result.clear


def test_expected_values_are_explained(logged):
    loss, kl = make_curve((20, 0, 0.002)), make_curve((20, 0, 0.05))
    run = logged(loss=loss, kl_token=kl, clip_fraction=[0] * 20, kl_old=[-1e-5] * 20)
    (note,) = diagnose(run).findings
    assert (note.severity, len(note.evidence)) == ("info", 4)


def test_forecast_extrapolates_the_zero_variance_fraction(logged):
    flat = [1 - 0.9 * 0.95**step for step in range(25)]
    config = {"filter": {"strategy": "zero_variance", "max_rounds": 8}}
    run = logged(config, zero_advantage_fraction=flat, refill_rounds=[2] * 25)
    assert "by step 40" in get_finding(run, "starvation").evidence[-1]  # 0.9 * 0.95^39 < 1/8


def test_thresholds_are_settings(logged):
    run = logged(zero_advantage_fraction=[0.6] * 9)
    assert "starvation" in diagnose(run).clear
    assert diagnose(run, Thresholds.parse(["starvation.share=0.5"])).problems
    for wrong, hint in (("starvation.shar=1", "starvation.share"), ("stall.factor=x", "number")):
        with pytest.raises(InputError, match=hint):
            Thresholds.parse([wrong])


def test_every_rule_is_documented_and_ordered():
    headings = ("Detects", "Why it matters", "Evidence", "False alarms", "Fixes")
    assert all(f"**{heading}.**" in rule.explanation for rule in RULES for heading in headings)
    known_names = {name for rule in RULES for name in (rule.name, rule.kind, *rule.causes)}
    assert {effect for rule in RULES for effect in rule.leads_to} <= known_names


def test_zero_variance_steps_are_excluded_from_the_gradient_baseline(logged):
    norms = [2.8, 0.006, 0.03, 2.7, 0.001, 0.004, 1.8, 3.0, 7.7]
    flat = [float(norm < 0.1) for norm in norms]
    assert get_finding(logged(grad_norm=norms), "gradient-blowup")
    assert (
        "gradient-blowup" in diagnose(logged(grad_norm=norms, zero_advantage_fraction=flat)).clear
    )


@pytest.mark.parametrize(("ratio", "cause"), [(1, None), (80, "importance-ratio")])
def test_loss_spike_keeps_its_sign_and_needs_a_large_ratio_for_that_cause(logged, ratio, cause):
    run = logged(policy_loss=[0.02] * 9 + [-30, 0.02], ratio_max=[1] * 9 + [ratio, 1])
    finding = get_finding(run, "loss-spike")

    assert finding.cause == cause and "spiked to -30" in finding.summary


def test_root_cause_inherits_severity_of_consequences(logged):
    length = make_curve((20, 400), (20, 40))
    assert get_finding(logged(response_length=length), "length-drift").severity == "warning"

    top_finding = diagnose(
        logged(response_length=length, reward=make_curve((26, 0.6), (14, 0.02)))
    ).worst
    assert (top_finding.rule, top_finding.severity) == ("length-drift", "critical")
