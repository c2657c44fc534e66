"""The decision rules of `experiment`, `verdict` and the Compare page.

`paired` and `unpaired` differ only in the statistical tests from which they fill `ArmEvidence`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from diagnosis.evidence import REWARD_SETTINGS
from diagnosis.failure_criteria import FailureCriterion
from diagnosis.rules import BY_NAME
from rollscope_core.mixture_keys import get_base_key
from workbench.experiments import statistics
from workbench.render.formats import format_count

VerdictKind = Literal["fixed", "no-effect", "worse", "inconclusive"]
Decision = tuple[VerdictKind, str]
"""A verdict and its reason."""

_REWARD_OR_DATA_SETTINGS = (*REWARD_SETTINGS, "task.", "data.val_f")


@dataclass(frozen=True)
class RunFailure:
    onset_step: int | None
    """The first step that meets the failure criterion."""
    signal_missing: bool
    """Whether the run did not record the criterion's signal, which counts as a failure."""

    @property
    def failed(self) -> bool:
        return self.onset_step is not None or self.signal_missing


@dataclass(frozen=True, kw_only=True)
class ArmEvidence:
    """The results of the tests of one arm against the control."""

    failures: int
    runs: int
    control_failures: int
    control_runs: int
    reward_name: str
    is_identical: bool
    """Whether the arm trained exactly as the control did."""
    obstacle: str | None
    """Why no number of further runs could decide."""
    reward_summary: str | None
    """Set if the arm is judged by its reward, since no signal shows the failure."""
    is_better: bool
    fails_more: bool
    is_reward_lower: bool
    """These three are statistically significant results."""
    is_reward_comparable: bool
    signal_missing: bool
    is_learning: bool
    has_stopped_learning: bool
    learning_doubt: str | None = None
    """Why fewer failures may only mean that the arm does not learn."""
    confounder: str | None = None
    """Another explanation of a significant improvement."""
    has_replicates: bool = True
    """False if the effect of the change cannot be separated from that of the seed."""

    @property
    def failure_summary(self) -> str:
        return (
            f"It failed in {self.failures} of {format_count(self.runs, 'run')}, and the control in "
            f"{self.control_failures} of {self.control_runs}."
        )


def evaluate_failure(
    criterion: FailureCriterion, signals: Mapping[str, pd.Series], start_step: int
) -> RunFailure:
    """Apply `criterion` to the steps of `signals` after `start_step`."""
    series = signals.get(criterion.signal)
    if series is None or (series := series.loc[start_step + 1 :]).empty:
        return RunFailure(None, signal_missing=True)
    failing_steps = series.index[criterion.flag_failing_steps(series)]
    return RunFailure(int(failing_steps[0]) if len(failing_steps) else None, signal_missing=False)


def decide_verdict(evidence: ArmEvidence) -> Decision:
    if evidence.is_identical:
        return "no-effect", "The change had no effect on training: it matched the control exactly."
    if evidence.obstacle:
        return "inconclusive", evidence.obstacle
    if evidence.reward_summary:
        verdict, reason = _decide_by_reward(evidence, evidence.reward_summary)
    else:
        verdict, reason = _decide_by_failures(evidence)
    if not evidence.has_replicates:
        return "inconclusive", reason
    if verdict == "fixed" and evidence.confounder:
        return "inconclusive", f"{reason} But {evidence.confounder}"
    return verdict, reason


def _decide_by_reward(evidence: ArmEvidence, summary: str) -> Decision:
    if evidence.fails_more:
        return "worse", evidence.failure_summary
    if not evidence.is_reward_comparable:
        return "inconclusive", (
            "Its validation reward or prompts differ from the control's, so the two cannot be "
            "compared. Give the run an eval.reward and a data.eval_path."
        )
    if evidence.failures or evidence.control_failures:
        summary += f" {evidence.failure_summary}"
    if evidence.is_reward_lower:
        return "worse", summary
    is_fixed = evidence.is_better and evidence.failures <= evidence.control_failures
    return "fixed" if is_fixed else "inconclusive", summary


def _decide_by_failures(evidence: ArmEvidence) -> Decision:
    counts, is_lower = evidence.failure_summary, evidence.is_reward_lower
    lower_reward = f"{counts} Its {evidence.reward_name} is lower than the control's."
    if evidence.signal_missing:
        return "no-effect", (
            "It does not log the failure's metric as the control does, so it stops the failure "
            "from being measured, which is no fix."
        )
    if evidence.fails_more:
        return "worse", counts
    if evidence.has_stopped_learning:
        return "worse" if is_lower else "no-effect", f"{counts} But it does not learn."

    half_control_rate = evidence.control_failures / evidence.control_runs / 2
    if evidence.is_better and evidence.failures / evidence.runs <= half_control_rate:
        if evidence.learning_doubt:
            return "inconclusive", f"{counts} But {evidence.learning_doubt}"
        if evidence.is_learning or (evidence.is_reward_comparable and not is_lower):
            return "fixed", lower_reward if is_lower else counts
        return "no-effect", f"{counts} But its {evidence.reward_name} does not rise."
    if is_lower:
        return "worse", lower_reward
    if (
        statistics.compute_rate_lower_bound(evidence.failures, evidence.runs)
        > half_control_rate
        > 0
    ):
        return "no-effect", f"{counts} It does not even halve the failures."
    return "inconclusive", counts


def is_reward_unchanged(overrides: Mapping[str, Any], has_shared_grader: bool) -> bool:
    """Return whether an arm with `overrides` has a validation reward comparable to the control's.

    With `has_shared_grader`, one function scores every arm's validation rollouts.
    """
    prefixes = "task." if has_shared_grader else _REWARD_OR_DATA_SETTINGS
    # A shared grader does not apply to a dataset that has its own reward function.
    has_dataset_reward = any(
        key != get_base_key(key) and get_base_key(key).startswith(REWARD_SETTINGS)
        for key in overrides
    )
    return not has_dataset_reward and not any(
        get_base_key(key).startswith(prefixes) for key in overrides
    )


def has_separate_grader(settings: Mapping[str, Any]) -> bool:
    """Return whether flat `settings` score validation with another function than training."""
    return settings.get("eval.reward") not in (None, settings.get("reward.function"))


def explain_untrusted_reward(rule: str | None, has_trusted_grader: bool, advice: str) -> str | None:
    """Return why the run's reward cannot judge a fix of `rule`, with `advice`, if it cannot."""
    if rule not in BY_NAME or not BY_NAME[rule].judged_by_reward or has_trusted_grader:
        return None
    return f"The finding is {rule}, so the run's own reward cannot judge a fix. {advice}"
