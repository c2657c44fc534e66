"""Experiment verdicts on hand-computed cases, simulations and real forks."""

import json
import math
import random
import re
import shutil
from collections import Counter

import pandas as pd
import pytest

from diagnosis.failure_criteria import FailureCriterion
from rollscope import InputError
from store import Run
from tests.trainer_harness import GRPO, ROOT, TrainerHarness
from tests.workbench.page_driver import get_text, visit_page
from trainer.run import main
from workbench.experiments import design, outcomes, paired, statistics, verdicts
from workbench.experiments.outcomes import RunOutcome
from workbench.jobs import job_set, queue
from workbench.reports import html_report


def make_outcomes(failures, gain=1.0, **fields):
    defaults = {"reward_before": 0.0, "changed": 1.0, "trace": "arm"}
    return [
        RunOutcome(marker == "x", reward_after=gain, **defaults | fields) for marker in failures
    ]


def judge_arm(control, arm, overrides=None, **fields):
    outcome_sets = make_outcomes(control, trace="control"), [make_outcomes(arm, **fields)]
    return paired.judge_arms(*outcome_sets, [overrides or {"kl.coef": 0}])[0]


@pytest.mark.parametrize(
    ("kl", "start", "gain", "expected"),
    [
        (4.0, 0, 0.0, "fixed"),
        (0.001, 0, 0.0, "no-effect"),
        (4.0, 2, 0.0, "inconclusive"),
        (None, 0, 1.0, "fixed"),
    ],
)
def test_recorded_arm_with_low_learning_rate_requires_evidence_of_learning(
    kl, start, gain, expected
):
    def make_side(failures, kl, gain, **fields):
        changed_fraction = outcomes._bound_changed_fraction(kl and pd.Series([0, kl]), start)
        return make_outcomes(failures, gain, recorded=True, changed=changed_fraction, **fields)

    control = make_side("xxxxx", kl and 20.0, -1.0, rate_sum=10.0, trace="control")
    (arm,) = paired.judge_arms(control, [make_side(".....", kl, gain, rate_sum=1.0)], [{"lr": 1}])

    assert arm.verdict == expected


def test_statistics_match_hand_computed_values():
    assert statistics.run_sign_test(5, 0) == pytest.approx(1 / 32)
    assert statistics.run_sign_test(3, 1) == pytest.approx(5 / 16)
    assert statistics.apply_holm_correction([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
    assert statistics.compute_mean_interval([1, 2, 3]) == pytest.approx(
        (2, -0.4841, 4.4841), abs=1e-4
    )
    assert [statistics.compute_min_seeds(arms) for arms in (1, 2, 3, 4)] == [5, 6, 6, 7]
    # With w wins and no loss the likelihood ratio is (2 ** (w + 1) - 1) / (w + 1): 31.9 at 7.
    assert statistics.estimate_seeds_to_add(1, 0, arms=1, runs=1) == 6
    assert statistics.compute_sequential_p_values([[1] * 7], [1]) == pytest.approx([8 / 255])
    assert statistics.compute_sequential_p_values([[1] * 6], [1]) == pytest.approx([7 / 127])


@pytest.mark.parametrize(
    ("control", "arm", "fields", "expected", "reason"),
    [
        ("xxxxx.....", "..........", {}, "fixed", "0 of 10"),
        ("xxx.......", "..........", {}, "inconclusive", "About 14 more seeds"),
        ("xxxxxxxxxx", "xxxxxxxxxx", {}, "no-effect", "halve"),
        ("..........", "xxxxxx....", {}, "worse", "6 of 10"),
        ("xxxxxx", "......", {"gain": 0.0, "changed": 0.0}, "worse", "does not learn"),
        ("xxxxxx", "......", {"gain": -1.0}, "no-effect", "does not rise"),
        ("xxxxxx", "xxxxxx", {"signal_missing": True}, "no-effect", "being measured"),
        ("xxxxxx", "xxxxxx", {"trace": "control"}, "no-effect", "no effect on training"),
        ("xxxxxx", "......", {"start": {"weights": 1}}, "inconclusive", "did not start"),
        ("xxxxxx", "......", {"error": "full disk"}, "inconclusive", "no seed"),
    ],
)
def test_verdicts(control, arm, fields, expected, reason):
    result = judge_arm(control, arm, **fields)
    assert result.verdict == expected and reason in result.reason


@pytest.mark.parametrize(("rate", "arms"), [(0.3, 1), (0.7, 3)])
def test_false_positive_rate_is_at_most_5_percent(rate, arms, monkeypatch):
    monkeypatch.setattr(statistics, "estimate_seeds_to_add", lambda *_: None)
    rng, trials = random.Random(0), 200

    def draw_outcomes(trace):
        return make_outcomes(["x" if rng.random() < rate else "." for _ in range(30)], trace=trace)

    results = (
        paired.judge_arms(
            draw_outcomes("c"), [draw_outcomes("a") for _ in range(arms)], [{}] * arms
        )
        for _ in range(trials)
    )
    assert sum(any(arm.verdict == "fixed" for arm in r) for r in results) <= 0.05 * trials


def test_sequential_false_positive_rate_is_at_most_5_percent():
    """Compute the exact rate over all sequences of 24 discordant pairs, testing from the 5th."""
    false_positive_rate = 0.0
    probabilities = {(wins, wins): math.comb(5, wins) / 32 for wins in range(6)}
    for pairs in range(5, 25):
        next_probabilities = Counter()
        for (first, wins), probability in probabilities.items():
            later_signs = [1] * (wins - first) + [-1] * (pairs - 5 - wins + first)
            signs = [1] * first + [-1] * (5 - first) + later_signs
            if statistics.compute_sequential_p_values([signs], [5])[0] <= 0.05:
                false_positive_rate += probability
            else:
                next_probabilities.update(
                    {(first, wins): probability / 2, (first, wins + 1): probability / 2}
                )
        probabilities = next_probabilities

    assert 1 / 32 < false_positive_rate <= 0.05


@pytest.mark.parametrize(
    ("gain", "overrides", "expected"),
    [(2.0, {}, "fixed"), (0.5, {}, "worse"), (2.0, {"reward.function": "a:b"}, "inconclusive")],
)
def test_validation_reward_decides_without_a_finding(gain, overrides, expected):
    control, arm = make_outcomes("......", trace="control"), make_outcomes("......", gain)

    assert paired.judge_arms(control, [arm], [overrides], by_reward=True)[0].verdict == expected


def test_scaling_a_signal_down_hides_no_spike():
    measure = FailureCriterion(signal="grad_norm", limit=10, rescales=True)
    assert measure.flag_failing_steps(pd.Series([1, 1, 1, 1, 1, 9, 50, float("nan")])).tolist()[
        5:
    ] == [
        0,
        1,
        1,
    ]
    assert measure.flag_failing_steps(pd.Series([1, 1, 1, 1, 1, 50]) / 1000).iloc[-1]


@pytest.fixture(scope="module")
def parent(tiny_model, tmp_path_factory):
    settings = f"{GRPO} advantage.std=none steps=10 checkpoint.every_steps=6"
    trainer = TrainerHarness(tiny_model, tmp_path_factory.mktemp("experiment"))
    return trainer(f"{settings} faults.outlier_reward=900 faults.from_step=8", "<b>run")


@pytest.fixture(scope="module")
def concluded(parent):
    """Run the experiment's jobs in this process. The queue is tested separately."""
    arms = [{"reward.clip": 2}, {"optimizer.lr": 0, "reward.clip": 2}]
    out = parent.path.parent / "trial"
    design.create_experiment(
        out, parent, design.plan_experiment(parent, arms, seeds=6), job_set.Resources()
    )
    for job in job_set.read_job_set(out).jobs:
        assert main([*job.arguments, "--out", str(out / job.name)]) == 0
    return paired.conclude_experiment(out)


@pytest.mark.slow
def test_fix_is_credited_and_zero_learning_rate_is_not(concluded):
    clipped_arm, zero_lr_arm = concluded.arms
    assert (concluded.start_step, concluded.control.failures, concluded.control.runs) == (6, 6, 6)
    assert (clipped_arm.verdict, clipped_arm.failures, clipped_arm.p_value) == (
        "fixed",
        0,
        pytest.approx(2 / 64),
    )
    assert (zero_lr_arm.verdict, zero_lr_arm.failures, zero_lr_arm.held_out_gain) == (
        "worse",
        0,
        (0, 0, 0),
    )
    assert "does not learn" in zero_lr_arm.reason
    assert "Initial weight checksum: same as the control's." in clipped_arm.checks
    assert "Learning rate that the optimizer used: 0 (control: 0.003)." in zero_lr_arm.checks
    assert json.loads(concluded.model_dump_json())["arms"][0]["overrides"] == {"reward.clip": 2}


@pytest.mark.slow
def test_verdict_shows_on_finding_and_in_report(parent, concluded, monkeypatch, listen_on):
    listen_on("127.0.0.1")
    monkeypatch.setattr("sys.argv", ["app.py", str(parent.path.parent)])
    assert "fixed It failed in 0 of 6 runs" in get_text(visit_page("diagnosis", run="<b>run"))
    assert "18 done" in get_text(visit_page("experiments"))
    opened_page = visit_page("compare", folder=parent.path.parent / "trial")
    pair = [opened_page.selectbox(key=f"link-{side}").value for side in ("first", "second")]
    assert pair == ["control-seed1", "arm1-seed1"]
    comparison_text = get_text(opened_page)
    assert "6 of 6 failed" in comparison_text and "0 of 6 failed" in comparison_text
    assert "The runs diverge at step" in comparison_text
    assert re.search(r"control 6 of 6 failed.* reward.clip=2 0 of 6 failed", comparison_text)
    assert f"A run fails if {concluded.measure}, as the experiment" in comparison_text

    html = html_report.render_html(
        parent, verdicts.list_verdicts(parent.path, parent.info().run_id, [])
    )
    assert all(
        fragment in html for fragment in ("reward-outlier", "<polyline", "reward.clip=2", "token")
    )
    assert "<b>run" not in html and "<script" not in html and "http" not in html.split("</head>")[1]


@pytest.mark.parametrize(
    ("arm", "cause"),
    [
        ({"seed": 3}, r"same in every arm\. Leave it out\.$"),
        ({"model.lora.rank": 2}, "are incompatible"),
        ({"data.path": "absent.csv"}, r"absent\.csv does not exist"),
        ({"task.options.api_key": "zq0zq0zq0zq0"}, "holds a secret"),
    ],
)
def test_arms_that_cannot_run_are_refused(parent, arm, cause):
    with pytest.raises(InputError, match=cause):
        design.plan_experiment(parent, [arm], seeds=2)


@pytest.mark.slow
def test_run_with_no_finding_gets_verdict_and_then_more_seeds(train):
    healthy, out = train(f"{GRPO} steps=2"), train.directory / "trial"
    experiment_plan = design.plan_experiment(healthy, [{"optimizer.lr": 0.01}], seeds=1)
    assert (
        experiment_plan.rule is None
        and "at least 5, and this has 1" in experiment_plan.list_warnings()[0]
    )
    design.create_experiment(out, healthy, experiment_plan, job_set.Resources())

    def finish_experiment():
        for job in job_set.read_job_set(out).jobs:
            if not (out / job.name).exists():
                assert main([*job.arguments, "--out", str(out / job.name)]) == 0
        return paired.conclude_experiment(out).arms[0]

    assert "validation reward is above the control's on" in finish_experiment().reason
    design.add_seeds(out, 1)
    assert finish_experiment().runs == 2 and job_set.read_job_set(out).is_signed_by_user()
    assert Run(out / "arm1-seed2").info().config["seed"] == 2
    assert [
        v.arms[0].runs
        for v in verdicts.list_verdicts(healthy.path, experiment_plan.parent_run_id, [])
    ] == [2]


def test_design_stored_with_null_limit_opens():
    assert (
        FailureCriterion.model_validate_json('{"signal": "grad_norm", "limit": null}').limit
        == math.inf
    )


@pytest.mark.slow
def test_later_smaller_experiment_does_not_replace_verdict(
    parent, concluded, tmp_path, monkeypatch
):
    copy = shutil.copytree(parent.path, tmp_path / "copy")
    single_run_arm = concluded.arms[0].model_copy(update={"runs": 1, "verdict": "inconclusive"})
    later_result = concluded.model_copy(
        update={"created": "2999-01-01 00:00:00", "arms": [single_run_arm]}
    )
    later_result.save_json(copy / verdicts.DIRECTORY / "later.json")
    monkeypatch.setattr("sys.argv", ["app.py", str(tmp_path)])

    page_text = get_text(visit_page("diagnosis", run="copy"))

    assert "fixed It failed in 0 of 6 runs" in page_text and "inconclusive" not in page_text


@pytest.mark.slow
def test_page_adds_seeds(parent, concluded, tmp_path, monkeypatch):
    shutil.copytree(parent.path.parent / "trial", tmp_path / "trial")
    detach_flags = []
    monkeypatch.setattr("sys.argv", ["app.py", str(tmp_path)])
    monkeypatch.setattr(
        queue, "start_detached_queue", lambda *_, trusted, restarts: detach_flags.append(trusted)
    )
    page = visit_page("experiments")
    page.number_input[0].set_value(2)
    page.checkbox[0].check().run().button(key="add:18").click().run()

    assert detach_flags == [True] and "6 waiting" in get_text(page)


def test_nondeterministic_updates_do_not_show_that_a_change_acted():
    fields = {"deterministic": False}
    control = make_outcomes("xxxxxx", trace="control", grad_norms=(1.0, 2.0), **fields)
    rounding_arm = make_outcomes("xxxxxx", grad_norms=(1.0, 2.00001), **fields)
    diverged_arm = make_outcomes("xxxxxx", grad_norms=(1.0, 3.0), **fields)
    same, other = paired.judge_arms(control, [rounding_arm, diverged_arm], [{}, {}])
    assert "no effect on training" in same.reason
    assert "does not show that the change had an effect" in other.checks[-1]


def test_arm_with_other_validation_prompts_is_not_credited():
    control = make_outcomes("......", 0.0, trace="control")
    arm = make_outcomes("......", validation_id="easier")
    (result,) = paired.judge_arms(control, [arm], [{"data.path": "easy.csv"}], by_reward=True)
    assert result.verdict == "inconclusive"


def test_hacked_reward_does_not_judge_a_fix():
    run = Run(ROOT / "sample_runs" / "reward-hacking")
    experiment_plan = design.plan_experiment(run, [{"kl.coef": 0}], seeds=6)
    control = make_outcomes("......", 0.5, trace="control")
    hacking_arm = make_outcomes("......", 0.9)
    settings = (
        0,
        experiment_plan.by_reward,
        experiment_plan.has_shared_grader,
        experiment_plan.reward_problem,
    )
    (arm,) = paired.judge_arms(control, [hacking_arm], experiment_plan.arms, *settings)
    assert arm.verdict == "inconclusive" and "eval.reward=MODULE:NAME" in arm.reason

    experiment_plan = design.plan_experiment(
        run, [{"kl.coef": 0, "eval.reward": "mine:strict"}], seeds=6
    )
    assert (experiment_plan.arms, experiment_plan.reward_problem) == ([{"kl.coef": 0}], None)
    assert experiment_plan.common["eval.reward"] == "mine:strict"
