"""The evidence on independently trained control and fix runs, which share no seeds."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from rollscope.metric_mapping.definitions import GENERIC
from workbench.experiments import decision, graders, independent_runs, statistics
from workbench.experiments import unpaired_outcomes as outcomes
from workbench.experiments import unpaired_statistics as tests
from workbench.experiments.decision import VerdictKind
from workbench.experiments.independent_runs import IndependentRun
from workbench.experiments.unpaired_outcomes import RunFailures
from workbench.experiments.unpaired_statistics import MIN_RUNS, Split, is_significant
from workbench.experiments.verdicts import Interval
from workbench.render.formats import format_number

_MAX_LISTED_SETTINGS = 3
_REWARDS = {"reward": "training reward", "eval_reward": "validation reward"}


@dataclass(frozen=True)
class IndependentRunResult:
    path: str
    last_step: int
    finding: str | None
    failed: bool | None
    """None if there is no failure criterion, or the run lacks its signal."""
    failed_at: int | None
    reward: float | None


@dataclass(frozen=True)
class SideSummary:
    runs: int
    failures: int
    reward: Interval | None
    results: list[IndependentRunResult]


@dataclass(frozen=True)
class FixSummary(SideSummary):
    overrides: dict[str, Any]
    verdict: VerdictKind
    reason: str
    p_value: float
    """The p-value for outperforming the controls, corrected for criterion selection from them."""
    more_seeds: int | None
    """The runs to add to each side."""
    checks: list[str]


@dataclass(frozen=True)
class UnpairedVerdict:
    rule: str | None
    measure: str | None
    reward_signal: str | None
    start_step: int
    last_step: int
    control: SideSummary
    arms: list[FixSummary]
    notes: list[str]


def judge_runs(control: Sequence[IndependentRun], fix: Sequence[IndependentRun]) -> UnpairedVerdict:
    (control, repeats), (fix, more_repeats) = map(independent_runs.deduplicate_runs, (control, fix))
    comparison = _Comparison(control, fix)
    verdict_kind, reason = decision.decide_verdict(comparison.collect_evidence())
    required_runs = (
        comparison.estimate_runs_needed()
        if verdict_kind == "inconclusive" and not comparison.find_obstacle()
        else None
    )
    if min(len(control), len(fix)) < 2 and verdict_kind == "inconclusive":
        reason += f" {comparison.describe_single_run_limit()}"
    elif required_runs:
        reason += f" About {required_runs} runs on each side should decide."
    arm = FixSummary(
        **vars(comparison.summarize_side(comparison.fix, comparison.fix_failures)),
        overrides=comparison.overrides,
        verdict=verdict_kind,
        reason=reason,
        p_value=comparison.p_value,
        more_seeds=required_runs and required_runs - min(len(control), len(fix)),
        checks=comparison.describe_checks(),
    )
    return UnpairedVerdict(
        comparison.rule,
        comparison.failures and comparison.failures.format_condition(),
        comparison.rewards and comparison.rewards.signal,
        comparison.start,
        comparison.end,
        comparison.summarize_side(comparison.control, comparison.control_failures),
        [arm],
        [*repeats, *more_repeats, *comparison.list_notes()],
    )


def compute_fix_p_value(
    runs: Sequence[IndependentRun],
    controls: int,
    measures: Sequence[RunFailures | None],
    rewards: Sequence[float],
) -> float:
    """Return the p-value that the runs after the first `controls` are better.

    The controls select a failure criterion, and without one `rewards` are compared.
    """

    def compute_p_value(split: Split) -> float:
        control, fix = split
        if failures := outcomes.select_criterion(control, runs, measures)[1]:
            control_failures, fix_failures = failures.count_failures(control, fix)
            return tests.compute_fisher_p_value(
                control_failures, len(control), fix_failures, len(fix)
            )
        if not rewards:
            return 1.0
        return tests.compute_rank_p_value(
            [rewards[run] for run in fix], [rewards[run] for run in control]
        )

    return tests.run_permutation_test(compute_p_value, controls, len(runs) - controls)


class _Comparison:
    """A comparison of two sets of runs. `control` and `fix` are indices into `runs`."""

    def __init__(self, control: Sequence[IndependentRun], fix: Sequence[IndependentRun]) -> None:
        self.runs, self.sides = [*control, *fix], (control, fix)
        self.control = tuple(range(len(control)))
        self.fix = tuple(range(len(control), len(self.runs)))
        self.overrides = independent_runs.find_overrides(control, fix)
        self.start = max(run.start_step for run in self.runs)
        self.measures = [outcomes.evaluate_runs(run, self.runs, self.start) for run in self.runs]
        self.rule, self.failures = outcomes.select_criterion(self.control, self.runs, self.measures)
        self.rewards = outcomes.collect_rewards(self.runs, self.start)
        self.scale_problem = outcomes.explain_scale_difference(
            control, fix, self.overrides, self.rewards.signal if self.rewards else "reward"
        )
        self.control_failures, self.fix_failures = 0, 0
        self.end = self.rewards.end if self.rewards else min(run.last_step for run in self.runs)
        if self.failures:
            self.control_failures, self.fix_failures = self.failures.count_failures(
                self.control, self.fix
            )
            self.end = self.failures.end
        finals = self._get_final_rewards(range(len(self.runs)))
        self.p_value = compute_fix_p_value(self.runs, len(control), self.measures, finals)

    def _get_final_rewards(self, side: Sequence[int]) -> list[float]:
        return [self.rewards.finals[run] for run in side] if self.rewards else []

    @property
    def _is_reward_lower(self) -> bool:
        lower = tests.compute_rank_p_value(
            self._get_final_rewards(self.control), self._get_final_rewards(self.fix)
        )
        return is_significant(lower) and not self.scale_problem

    @property
    def _reward_name(self) -> str:
        return _REWARDS[self.rewards.signal if self.rewards else "reward"]

    def collect_evidence(self) -> decision.ArmEvidence:
        control_digests = {self.runs[index].digest for index in self.control}
        counts = (self.fix_failures, len(self.fix), self.control_failures, len(self.control))
        obstacle, failures, summary = self.find_obstacle(), self.failures, None
        if not (failures or obstacle):
            fix_mean, control_mean = (
                format_number(float(np.mean(self._get_final_rewards(side))))
                for side in (self.fix, self.control)
            )
            summary = (
                f"Its {self._reward_name} ends at {fix_mean}, and the controls' at {control_mean}."
            )
        return decision.ArmEvidence(
            failures=self.fix_failures,
            runs=len(self.fix),
            control_failures=self.control_failures,
            control_runs=len(self.control),
            reward_name=self._reward_name,
            is_identical=all(self.runs[index].digest in control_digests for index in self.fix),
            obstacle=obstacle,
            reward_summary=summary,
            is_better=is_significant(self.p_value),
            fails_more=is_significant(tests.compute_fisher_p_value(*counts)),
            is_reward_lower=self._is_reward_lower,
            is_reward_comparable=not self.scale_problem,
            signal_missing=bool(failures and all(failures.unmeasured[i] for i in self.fix)),
            is_learning=self._is_learning(),
            has_stopped_learning=self._has_stopped_learning(),
            learning_doubt=None if self.rewards else "with no reward, it may just not be learning.",
            confounder=self._find_confounder(),
            has_replicates=min(map(len, self.sides)) > 1,
        )

    def find_obstacle(self) -> str | None:
        """Return why no number of such runs could decide, if there is a reason."""
        trainers = [{run.source for run in side} - {GENERIC} for side in self.sides]
        if all(trainers) and trainers[0] != trainers[1]:
            control_trainers, fix_trainers = (" and ".join(sorted(names)) for names in trainers)
            return (
                f"The controls are from {control_trainers} and the fix runs from "
                f"{fix_trainers}, so more than the fix differs, and their metrics may "
                "not be comparable. Use one trainer."
            )
        if short := next((run for run in self.runs if run.last_step <= self.start), None):
            return (
                f"{short.label} ends at step {short.last_step}, and another run begins after step "
                f"{self.start}, so they share no steps. Train it further, or leave it out."
            )
        if self.failures and (cut := self._explain_short_run(self.failures)):
            return cut
        on_reward = not self.failures or "reward" in self.failures.measure.signal
        if on_reward and self.scale_problem:
            return f"{self.scale_problem}, so the two cannot be compared. Score both sides alike."
        if not self.failures and not self.rewards:
            return "No signal shows a failure in the controls, and not every run logs a reward."
        is_validation = self.rewards is not None and self.rewards.signal == "eval_reward"
        return decision.explain_untrusted_reward(
            self.rule,
            is_validation and all(decision.has_separate_grader(r.settings) for r in self.sides[0]),
            "Score the validation rollouts of both sides with one correct grader, such as "
            "eval.reward in Rollscope's trainer.",
        )

    def _explain_short_run(self, failures: RunFailures) -> str | None:
        onsets = [onset for run in self.control if (onset := failures.onsets[run]) is not None]
        if 2 * self.control_failures >= len(onsets):
            return None
        short = next(run for run in self.runs if run.last_step == failures.end)
        when = " to ".join(map(str, sorted({min(onsets), max(onsets)})))
        return (
            f"{short.label} ends at step {short.last_step}, and the controls fail at step {when}. "
            f"Train every run past step {max(onsets)}, or leave out those that stop before it."
        )

    def _is_rising(self, side: Sequence[int], to_best: bool = False) -> bool:
        """Return whether most runs of `side` gain beyond noise, or significantly many gain."""
        curves = [self.rewards.curves[run] for run in side] if self.rewards else []
        gains = [outcomes.compute_gain(curve, to_best) for curve in curves]
        # The best window is selected from many, so it needs a wider margin.
        if 2 * sum(gain.get_sign(1.5 if to_best else 1) > 0 for gain in gains) > len(side):
            return True
        return not to_best and is_significant(
            statistics.compute_positive_p_value([g.change for g in gains])
        )

    def _is_learning(self) -> bool:
        return self._is_rising(self.fix)

    def _has_stopped_learning(self) -> bool:
        """Return whether the fix's reward does not rise, while its policy is static or the
        controls' rose.
        """
        if 2 * self.fix_failures > len(self.fix) or self._is_learning():
            return False
        idle = 2 * sum(self.runs[run].idle for run in self.fix) > len(self.fix)
        return idle or self._is_rising(self.control, to_best=True)

    def _find_confounder(self) -> str | None:
        """Return a reason not to credit a significant result to the fix, if there is one."""
        control, fix = ([run.start_step for run in side] for side in self.sides)
        for start_steps, others in ((fix, control), (control, fix)):
            for step, count in Counter(start_steps).items():
                if step and count > 1 and step not in others:
                    return (
                        f"only one side starts from a checkpoint of step {step}, which may be what "
                        "differs. Start the other side from it too."
                    )
        if self.failures:
            late = sum(self.failures.onsets[run] is not None for run in self.fix)
            if 2 * late / len(fix) > self.control_failures / len(control):
                return f"{late} of its runs fail after step {self.end}, so it may only delay that."
        control_crash_rate, fix_crash_rate = (
            np.mean([r.crashed or r.diverged for r in side]) for side in self.sides
        )
        return (
            "its runs crash more often than the controls."
            if fix_crash_rate > control_crash_rate
            else None
        )

    def estimate_runs_needed(self) -> int | None:
        fewest = max(MIN_RUNS, min(map(len, self.sides)) + 1)
        if self.failures:
            # A pseudo-count of 0.5, since a few runs cannot show a rate of 0 or 1.
            control_rate = (self.control_failures + 0.5) / (len(self.control) + 1)
            fix_rate = self.fix_failures / len(self.fix)
            return (
                tests.estimate_runs_for_failures(control_rate, fix_rate, fewest)
                if 2 * fix_rate <= control_rate
                else None
            )
        pairs = np.subtract.outer(
            self._get_final_rewards(self.fix), self._get_final_rewards(self.control)
        )
        return tests.estimate_runs_for_rewards(float(np.sign(pairs).mean() + 1) / 2, fewest)

    def describe_single_run_limit(self) -> str:
        text = (
            "With one run on a side, a difference can be compared with that run's noise, but "
            "it may be due to the seed rather than the change. "
        )
        if not self.failures:
            return text + (
                f"{MIN_RUNS} runs of each would decide if every fix run beat every control, and "
                f"about {tests.estimate_runs_for_rewards(0.8)} if it won four comparisons in five."
            )
        return text + (
            f"{MIN_RUNS} runs of each would decide if every control failed and no fix run did, "
            f"and about {tests.estimate_runs_for_failures(0.5, 0)} if half of the controls failed."
        )

    def describe_checks(self) -> list[str]:
        """With one run on each side, describe the difference between their final values."""
        if len(self.runs) != 2 or self.find_obstacle():
            return []
        curves: dict[str, list[pd.Series]] = {}
        if self.failures and self.rule != "crash":
            name, end = self.failures.measure.signal, min(run.last_step for run in self.runs)
            curves[name] = [
                run.get_signal(name, self.start, end).loc[np.isfinite] for run in self.runs
            ]
        if self.rewards and not self.scale_problem:
            curves[self.rewards.signal] = self.rewards.curves
        return [
            _describe_difference(name, *pair)
            for name, pair in curves.items()
            if all(map(len, pair))
        ]

    def list_notes(self) -> list[str]:
        notes = []
        if self.rule and len(self.control) > 1:
            notes.append(
                "The test is valid only if you gave every run that you trained. A control "
                "that was picked because it failed favors any fix."
            )
        if not self.rule:
            notes.append("The controls have no finding, so the runs are judged by their reward.")
        evidence = ([run.grader for run in side] for side in self.sides)
        if differing_arguments := graders.list_command_differences(*evidence):
            notes.append(
                f"The commands of the two sides differ in: {shlex.join(differing_arguments)}"
            )
        if self.scale_problem and self.failures:
            notes.append(f"{self.scale_problem}, so only its own rise counts.")
        if self.start:
            notes.append(f"Steps up to {self.start} are inherited or absent, and are not judged.")
        if self.start < self.end < (longest := max(run.last_step for run in self.runs)):
            notes.append(f"Not every run reaches step {longest}, so later steps are not judged.")
        if not (self.overrides or differing_arguments):
            has_settings = all(any(run.settings for run in side) for side in self.sides)
            notes.append(
                "No recorded setting differs between the sides."
                if has_settings
                else "The logs lack a config, so the settings that differ are unknown."
            )
        for title, side in zip(("controls", "fix runs"), self.sides, strict=True):
            if keys := independent_runs.list_varying_settings(side):
                notes.append(
                    f"The {title} differ among themselves in "
                    f"{', '.join(keys[:_MAX_LISTED_SETTINGS])}."
                )
        for rule, count in Counter(run.rule for run in self.sides[1] if run.rule).items():
            notes.append(f"The main finding is {rule} in {count} of the fix runs.")
        return notes

    def summarize_side(self, indices: Sequence[int], failed: int) -> SideSummary:
        failures, results = self.failures, []
        for index in indices:
            run = self.runs[index]
            known = (
                failures.has_failed(index) if failures and not failures.unmeasured[index] else None
            )
            onset = failures.onsets[index] if failures else None
            reward = self.rewards.finals[index] if self.rewards else None
            results.append(
                IndependentRunResult(run.label, run.last_step, run.rule, known, onset, reward)
            )
        return SideSummary(
            len(indices),
            failed,
            statistics.compute_mean_interval(self._get_final_rewards(indices)),
            results,
        )


def _describe_difference(name: str, control: pd.Series, fix: pd.Series) -> str:
    gap = outcomes.compute_gap(control, fix)
    ends = (
        f"{name} ends at {format_number(gap.after)}, and at {format_number(gap.before)} in "
        "the control"
    )
    if not np.isfinite(gap.error):
        return f"{ends}. There are too few steps to estimate their noise."
    where = "beyond" if gap.get_sign(1) else "within"
    return (
        f"{ends}. The difference is {where} the 95% margin of their step-to-step noise, "
        f"±{format_number(gap.margin)}."
    )
