"""Most groups have equal rewards, and so give no gradient."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from diagnosis import failure_criteria, limits
from diagnosis.analyses import progress, updates
from diagnosis.analyses.groups import KINDS, fill_forecast, flat_groups
from diagnosis.analyses.time import time_parts
from diagnosis.evidence import Evidence
from diagnosis.findings import (
    SEVERITIES,
    Finding,
    NotApplicable,
    NotAssessable,
    Remedy,
    Severity,
    Suspect,
    format_summary,
)
from diagnosis.rule import Rule
from diagnosis.series import (
    estimate_noise_std,
    find_interval_start,
    format_step_range,
    select_steps,
)
from diagnosis.text import grader_audit, responses

NAME = "starvation"
SIGNAL = "zero_advantage_fraction"
EXPLANATION = """\
**Detects.** Over `steps` steps, or more with small batches, at least the fraction `share` of the \
groups have zero variance: all their rollouts have the same reward. It is measured before any \
filter. With dynamic sampling, it warns once a batch costs `refill_cost` times as much as at \
first. If the fraction is not logged, it is estimated from counts of dropped or zero-variance \
groups, from steps with no reward variance, or from a reward saturated at an end of its range, \
and the check then never passes. A batch that does not fill counts too, as does `failing_share` \
in a run that gains nothing.

**Why it matters.** A zero-variance group has zero advantage under a group baseline, so its \
compute is wasted. Dynamic sampling hides this from every metric but time: a step costs 1 / (1 - \
fraction) batches, until the batch no longer fills.

**Evidence.** Each zero-variance group is classified by its rewards, responses, reference answer \
and retrieved passages. A response is correct if it equals the answer, or gives it last in \
`\\boxed{}`, after `####` or in `<answer>` tags. The class of over half of the groups is the \
cause. A reward that drops to a constant in one step, with the policy unchanged, is broken. The \
step at which the batch stops filling is forecast from the last twenty steps.

**False alarms.** A run that has learned its data has zero-variance groups, and may simply be \
finished. In an imported run without dynamic sampling, that is `info` if the validation reward \
rose too. The rule does not apply to groups of one, as in most PPO runs.

**Fixes.** Remove solved prompts, use larger groups, add easier prompts, or raise the \
temperature if responses are identical.
"""

_TO_LOG = {
    "prompts-solved": "each group's rewards, before any filter",
    "prompts-too-hard": "the responses of zero-variance groups, with their reference answers",
    "no-diversity": "the count of distinct responses in each group",
    "reward-broken": "the reward's errors, and its score for a known right answer",
    "retrieval-miss": "whether the searches return the gold passages",
}
_EXPLAINS = {
    "prompts-solved": ("entropy-collapse",),
    "prompts-too-hard": ("reward-component",),
    **dict.fromkeys(("reward-broken", "retrieval-miss"), ("reward-collapse", "reward-component")),
}
_ANY_ROLLOUT = "SELECT 1 FROM rollouts WHERE step BETWEEN ? AND ? LIMIT 1"
_EXACT = 1e-9
_FROM_MEAN = "inferred from the mean reward"


class StarvationLimits(limits.Limits, section=NAME):
    share: float = limits.define_fraction(0.75, "Fraction of zero-variance groups that counts.")
    failing_share: float = limits.define_fraction(
        0.5, "Fraction that counts over a whole run that earns little and shows no gain."
    )
    failing_level: float = limits.define_fraction(
        0.25, "Normalized reward, from 0 to 1, below which it earns little."
    )
    critical: float = limits.define_fraction(0.9, "Fraction from which it is critical.")
    steps: int = limits.define_count(5, "Steps over which the fraction is averaged.")
    refill_share: float = limits.define_fraction(
        0.5, "Fraction that counts with dynamic sampling, once the cost has grown by `refill_cost`."
    )
    refill_cost: float = limits.define_factor(
        1.35, "Growth of 1 / (1 - share) since the first steps."
    )
    few_groups: int = limits.define_count(16, "Groups that must be averaged for a critical share.")
    enough_groups: int = limits.define_count(40, "Groups that must be averaged for a warning.")
    many_groups: int = limits.define_count(
        100, "Groups that must be averaged for a warning by `refill_cost`."
    )
    top: float = limits.define_fraction(0.99, "Mean score, from 0 to 1, that counts as saturated.")
    rounds: int = limits.define_count(4, "Sampling rounds in an open step that count.")
    cause_share: float = limits.define_fraction(
        0.5, "Fraction of the zero-variance groups, or of failed rewards, that names a cause."
    )
    broken_share: float = limits.define_fraction(
        0.2, "The same for a broken reward, which shows only where an answer was right."
    )
    identical_share: float = limits.define_fraction(
        0.25, "The same for identical rollouts, where most zero-variance groups are identical."
    )
    suspect_share: float = limits.define_fraction(
        0.1, "Fraction of the zero-variance groups from which a kind gets an example rollout."
    )
    greedy_temperature: float = limits.define_amount(
        0.3, "Temperature up to which sampling counts as greedy."
    )
    low_recall: float = limits.define_fraction(
        0.25, "Passage recall below which retrieval counts as the cause."
    )
    solved_level: float = limits.define_fraction(
        0.85, "Normalized reward, from 0 to 1, from which prompts count as solved."
    )
    dead_noise: float = limits.define_amount(
        2, "Multiple of its noise by which a reward must drop at once to count as broken."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | NotApplicable | None:
    if _has_no_groups(evidence):
        return NotApplicable(NAME, "the run does not compare rollouts within groups")
    if evidence.get_setting("distillation"):
        return NotApplicable(
            NAME, "the run is distilled from a teacher, not trained on its rewards"
        )
    outcome, unfilled_outcome = _check_steps(evidence), _check_unfilled_batch(evidence)
    if not unfilled_outcome or not isinstance(outcome, Finding) or outcome.severity == "info":
        return unfilled_outcome or outcome
    severity = max(outcome.severity, unfilled_outcome.severity, key=SEVERITIES.index)
    evidence_lines = [*outcome.evidence, unfilled_outcome.summary]
    return replace(
        outcome, severity=severity, last_step=unfilled_outcome.last_step, evidence=evidence_lines
    )


def _has_no_groups(evidence: Evidence) -> bool:
    """Where the group size is not stated, a critic and no figure about groups show it."""
    if size := evidence.get_number("batch.group_size"):
        return size == 1
    group_signal = evidence.get_finite(SIGNAL, "group_reward_std", "refill_rounds")
    has_critic = len(evidence.get_signal("value_loss")) > 0
    return has_critic and group_signal.empty and not evidence.get_events("refill")


def _check_steps(evidence: Evidence) -> Finding | NotAssessable | None:
    limits, measured_fraction = evidence.get_limits(StarvationLimits), evidence.get_finite(SIGNAL)
    # A fraction logged after dynamic sampling is always 0, so the round count is also used.
    zero_fraction = (
        measured_fraction
        if measured_fraction.any()
        else _estimate_zero_variance_fraction(evidence, measured_fraction)
    )
    if zero_fraction.empty:
        return NotAssessable(NAME, [SIGNAL])
    rounds = evidence.get_finite("refill_rounds")
    if max(len(zero_fraction), rounds.sum()) < limits.steps:
        enough = len(measured_fraction) and zero_fraction.mean() < limits.share
        return None if enough else NotAssessable(NAME, [f"{limits.steps} steps of {SIGNAL}"])
    short, long = (
        _select_window(evidence, zero_fraction, groups)
        for groups in (limits.few_groups, limits.enough_groups)
    )
    rolling_mean = zero_fraction.rolling(short).mean()
    critical = rolling_mean >= limits.critical - _EXACT
    is_starved = critical | (zero_fraction.rolling(long).mean() >= limits.share - _EXACT)
    refills = evidence.get_setting("filter.strategy") == "zero_variance" or (rounds > 1).any()
    refills = refills or evidence.get_finite("dropped_groups").any()
    is_costly = _flag_costly_steps(evidence, zero_fraction, short) & bool(refills)
    if not (is_starved | is_costly).any():
        if _is_failing_throughout(evidence, zero_fraction):
            return _build_finding(
                evidence,
                zero_fraction,
                "warning",
                int(zero_fraction.index[0]),
                int(zero_fraction.index[-1]),
            )
        return NotAssessable(NAME, [SIGNAL]) if measured_fraction.empty else None

    flagged_steps = zero_fraction.index[is_starved | is_costly]
    high = (
        zero_fraction
        >= min(limits.share, zero_fraction.loc[: flagged_steps[0]].iloc[-short:].mean()) - _EXACT
    )
    recent = high.loc[: flagged_steps[0]].iloc[-short:]
    onset, last = find_interval_start(high, int(recent.index[recent][0])), int(flagged_steps[-1])
    is_transient = not is_starved.any() and not is_costly.iloc[-short:].any()
    # A run may begin with prompts that are too hard for it, and outgrow them.
    outgrown = (
        len(zero_fraction.loc[last:]) > len(zero_fraction) / 3
        and progress.compare_reward_after(evidence, last) == 1
    )
    done = not refills and _has_mastered(evidence, onset, last)
    severity = (
        "info" if is_transient or outgrown or done else "critical" if critical.any() else "warning"
    )
    return _build_finding(evidence, zero_fraction, severity, onset, last)


def _has_mastered(evidence: Evidence, onset: int, last: int) -> bool:
    """The reward is at its top, and the validation reward bears that out."""
    validation = progress.compute_reward_trend(evidence, "eval_reward")
    at_top = (
        _compute_normalized_reward(evidence, onset, last)
        > evidence.get_limits(StarvationLimits).solved_level
    )
    return bool(
        evidence.is_external and at_top and validation and validation.rose and not validation.fell
    )


def _is_failing_throughout(evidence: Evidence, zero_fraction: pd.Series) -> bool:
    limits = evidence.get_limits(StarvationLimits)
    return (
        len(zero_fraction) >= 4 * limits.steps
        and zero_fraction.mean() >= limits.failing_share
        and _compute_normalized_reward(evidence, zero_fraction.index[0], zero_fraction.index[-1])
        < limits.failing_level
        and progress.assess_progress(evidence)[0] in ("unknown", "not-learning")
    )


def _flag_costly_steps(evidence: Evidence, zero_fraction: pd.Series, longest: int) -> pd.Series:
    limits = evidence.get_limits(StarvationLimits)
    window = _select_window(evidence, zero_fraction, limits.many_groups, at_least=3)
    recent = zero_fraction.rolling(min(window, longest)).mean()
    grown = limits.refill_cost * (1 - recent) <= 1 - recent.dropna().iloc[0]
    return grown & (recent >= limits.refill_share)


def _select_window(
    evidence: Evidence, zero_fraction: pd.Series, groups: int, at_least: int | None = None
) -> int:
    """Small batches are flat by chance, so they are averaged over up to three times the steps."""
    limits = evidence.get_limits(StarvationLimits)
    steps, group_count = limits.steps, evidence.get_number("batch.groups")
    if group_count is None:  # A fraction of few groups takes few values.
        gaps = np.diff(np.unique([0, *zero_fraction.round(6), 1]))
        group_count = float(np.clip(1 / gaps.min(), 2, limits.enough_groups / steps))
    group_count *= max([1, *evidence.get_finite("refill_rounds").iloc[-steps:]])
    chances = 1 + max(
        0, np.log(len(zero_fraction) / limits.enough_groups)
    )  # A long run has more of them.
    required = max(at_least or steps, round(chances * groups / group_count))
    return min(len(zero_fraction), round(3 * steps * chances), required)


def _estimate_zero_variance_fraction(evidence: Evidence, measured: pd.Series) -> pd.Series:
    """Return a lower bound on the zero-variance fraction, for a run that does not log it."""
    rounds = evidence.get_finite("refill_rounds")
    if (rounds > 2).any():
        return 1 - 1 / (rounds - 1).clip(1)
    if len(estimated_fraction := _estimate_from_counts(evidence)):
        return estimated_fraction
    if len(measured):
        return measured
    spread = evidence.get_finite("group_reward_std", "reward_std", "advantage_max")
    if spread.empty:
        spread = (evidence.get_finite("reward_max") - evidence.get_finite("reward_min")).dropna()
    return (spread == 0).astype(float) if len(spread) else _detect_saturated_reward(evidence)


def _estimate_from_counts(evidence: Evidence) -> pd.Series:
    """From the groups that a filter dropped, or that were counted as flat."""
    dropped_counts = evidence.get_finite("dropped_groups")
    groups = evidence.get_number("batch.groups")
    seconds = evidence.get_finite("rollout_seconds").reindex(dropped_counts.index).dropna()
    if dropped_counts.any() and not groups and len(seconds) > 2 and dropped_counts.nunique() > 2:
        # Rollout time is in proportion to the groups drawn, which gives the batch's size.
        slope, intercept = np.polyfit(dropped_counts.loc[seconds.index], seconds, 1)
        groups = intercept / slope if min(slope, intercept) > 0 else None
    if not groups:
        return dropped_counts.iloc[:0]
    return (
        dropped_counts / (dropped_counts + groups)
        if dropped_counts.any()
        else evidence.get_finite("flat_groups") / groups
    )


def _detect_saturated_reward(evidence: Evidence) -> pd.Series:
    """Flag the steps whose mean reward is at an end of its range, where every advantage is 0."""
    reward, limits = evidence.get_finite("reward"), evidence.get_limits(StarvationLimits)
    if len(reward) < limits.enough_groups / 2 or (
        reward.nunique() == 1 and reward.iloc[0] not in (0, 1)
    ):
        return reward.iloc[:0]
    ends = [end for end in (reward.min(), reward.max()) if (reward == end).sum() >= limits.steps]
    is_saturated = reward.isin(ends) | ((reward >= limits.top) & bool(reward.between(0, 1).all()))
    # Single prompts are often all right or all wrong, so it takes a long stretch.
    often = (
        is_saturated.rolling(4 * limits.steps, center=True, min_periods=1).mean() >= limits.share
    )
    return (is_saturated & often).astype(float).rename(_FROM_MEAN)


def _is_from_mean(zero_fraction: pd.Series) -> bool:
    return zero_fraction.name == _FROM_MEAN


def _build_finding(
    evidence: Evidence, zero_fraction: pd.Series, severity: Severity, onset: int, last: int
) -> Finding:
    totals = {"groups": "sum", "identical": "sum", "step": "last", "rollout_id": "last"}
    kinds = flat_groups(evidence, onset, last).groupby("kind").agg(totals)
    kinds = kinds.sort_values("groups", ascending=False, kind="stable")
    main_kind = _find_main_kind(evidence, kinds, onset, last)
    cause = None if main_kind == "constant" else main_kind
    counts = kinds["groups"]
    evidence_lines = [
        f"In {n} of {counts.sum()} zero-variance groups, {KINDS[str(k)]}."
        for k, n in counts.items()
    ]
    if not evidence_lines and evidence.read_rows(_ANY_ROLLOUT, [onset, last]):
        evidence_lines = [
            "The stored rollouts of those steps have no zero-variance group from which to "
            "identify the cause."
        ]
    reason = KINDS.get(main_kind or "")
    main_kind_count = counts.get(main_kind or "", 0)
    # That one affects them all.
    if 0 < main_kind_count < counts.sum() and main_kind != "reward-broken":
        reason = f"in {main_kind_count} of these {counts.sum()} groups, {reason}"
    mean_fraction = select_steps(zero_fraction, onset, last).mean()
    if _is_from_mean(zero_fraction):
        evidence_lines.append(
            "Groups are not logged. This is inferred from a mean reward at the end of its range."
        )
    if (
        last < zero_fraction.index[-1]
        and not _is_from_mean(zero_fraction)
        and (now := zero_fraction.iloc[-3:].mean()) < evidence.get_limits(StarvationLimits).share
    ):
        evidence_lines.append(f"The fraction fell after step {last}, and is now {now:.0%}.")
    exact = "" if evidence.get_finite(SIGNAL).any() or mean_fraction == 1 else "at least "
    return Finding(
        NAME,
        severity,
        onset,
        last,
        format_summary(
            f"From step {onset}, {exact}{mean_fraction:.0%} of the groups "
            f"{'had' if severity == 'info' else 'have'} zero reward variance, and so "
            "zero advantage",
            reason,
        ),
        cause,
        evidence_lines + _describe_cost(evidence, onset, last),
        _suggest_fixes(evidence, cause),
        signals=[SIGNAL, "rollout_seconds", "reward", "reward_kept"],
        suspects=[
            Suspect(int(row["step"]), int(row["rollout_id"]), KINDS[str(kind)])
            for kind, row in kinds.iterrows()
            if row["groups"] >= evidence.get_limits(StarvationLimits).suspect_share * counts.sum()
        ],
    )


def _describe_cost(evidence: Evidence, onset: int, last: int) -> list[str]:
    evidence_lines, seconds_by_part = [], time_parts(evidence).loc[onset:last].sum()
    if seconds_by_part["discarded"]:
        evidence_lines.append(
            f"Groups that the filter dropped took {seconds_by_part['discarded']:.3g} of the "
            f"{seconds_by_part.sum():.3g} seconds of steps {onset} to {last}."
        )
    seconds = evidence.get_finite("rollout_seconds")
    early_seconds = seconds.loc[: onset - 1].iloc[:5]
    late_seconds = select_steps(seconds, onset, last).iloc[-5:]
    if (
        len(early_seconds)
        and len(late_seconds)
        and late_seconds.median() > 1.5 * early_seconds.median()
    ):
        evidence_lines.append(
            f"The median rollout time was {early_seconds.median():.3g} s in "
            f"{format_step_range(early_seconds)}, and {late_seconds.median():.3g} s in "
            f"{format_step_range(late_seconds)}."
        )
    if (evidence.get_finite("refill_rounds") > 1).any() and (forecast := fill_forecast(evidence)):
        budget = f"its limit of {forecast.budget} sampling rounds"
        evidence_lines.append(
            (
                f"Since step {forecast.step}, dynamic sampling has needed more than "
                f"{budget} to fill a batch."
            )
            if forecast.reached
            else (
                f"Dynamic sampling is projected to need more than {budget} to fill a batch "
                f"by step {forecast.step}."
            )
        )
    return evidence_lines


def _find_main_kind(evidence: Evidence, kinds: pd.DataFrame, onset: int, last: int) -> str | None:
    """`kinds` has the counts of flat `groups` and `identical` ones, the commonest kind first."""
    limits = evidence.get_limits(StarvationLimits)
    if _has_reward_stopped(evidence, onset, last) or _accepts_every_answer(evidence, onset):
        return "reward-broken"
    cut_off = select_steps(evidence.get_finite("truncated_fraction"), onset, last).mean()
    if cut_off > limits.critical and not _compute_normalized_reward(evidence, onset, last) >= 0.5:
        return "truncation"
    if kinds.empty:
        return _infer_from_signals(evidence, onset, last)
    shares = kinds["groups"] / kinds["groups"].sum()
    # A dead reward shows only on the groups that deserved more, and the others look too hard.
    if shares.get("reward-broken", 0) > limits.broken_share:
        return "reward-broken"
    # A sampler that never varies makes right answers flat too, and those look solved.
    is_mostly_identical = kinds["identical"].sum() > kinds["groups"].sum() * limits.cause_share
    if is_mostly_identical and (
        shares.get("no-diversity", 0) > limits.identical_share or _is_nearly_greedy(evidence)
    ):
        return "no-diversity"
    return str(shares.index[0]) if shares.iloc[0] > limits.cause_share else None


def _accepts_every_answer(evidence: Evidence, onset: int) -> bool:
    """The groups look solved, but by wrong answers."""
    sample = responses.sample_responses(evidence)
    false_positives = grader_audit.audit_grading(sample).false_positives
    since = [response in false_positives for response in sample if response.step >= onset]
    return sum(since) > evidence.get_limits(StarvationLimits).cause_share * len(since)


def _is_nearly_greedy(evidence: Evidence) -> bool:
    temperature = evidence.get_number("sampling.temperature")
    cold = (
        temperature is not None
        and temperature <= evidence.get_limits(StarvationLimits).greedy_temperature
    )
    return cold or evidence.get_number("sampling.top_k") == 1


def _has_reward_stopped(evidence: Evidence, onset: int, last: int) -> bool:
    """Return whether the reward fell to a constant in one step, while responses were unchanged."""
    reward = evidence.get_finite("reward")
    before, after = reward.loc[: onset - 1].iloc[-5:], select_steps(reward, onset, last)
    if len(before) < 3 or after.nunique() != 1 or before.iloc[-1] <= after.iloc[0]:
        return False
    return before.mean() - after.iloc[0] > evidence.get_limits(
        StarvationLimits
    ).dead_noise * estimate_noise_std(before) and updates.is_policy_stable(evidence, onset)


def _infer_from_signals(evidence: Evidence, onset: int, last: int) -> str | None:
    limits = evidence.get_limits(StarvationLimits)

    def compute_mean(name: str) -> float:
        return select_steps(evidence.get_finite(name), onset, last).mean()

    if compute_mean("reward_error_fraction") > limits.cause_share:
        return "reward-broken"
    dropped_as_solved = compute_mean("dropped_solved_groups") / (
        compute_mean("dropped_groups") or 1
    )
    if (
        compute_mean("solved_fraction") > limits.cause_share
        or dropped_as_solved > limits.cause_share
    ):
        return "prompts-solved"
    min_reward, max_reward = progress.get_reward_range(evidence, evidence.get_finite("reward"))
    if _has_mastered(evidence, onset, last):
        return "prompts-solved"
    if max_reward > min_reward and compute_mean("reward") > min_reward + limits.solved_level * (
        max_reward - min_reward
    ):
        return "prompts-solved"
    return "retrieval-miss" if compute_mean("passage_recall") < limits.low_recall else None


def _suggest_fixes(evidence: Evidence, cause: str | None, refilling: bool = False) -> list[Remedy]:
    options: list[tuple[dict[str, Any], str]] = []
    if cause == "reward-broken":
        return [
            Remedy(
                {},
                "Run the reward function on an example response, and fix it. No setting can "
                "correct this.",
            )
        ]
    if cause == "truncation":
        return [updates.suggest_longer_limit(evidence)]
    if cause == "retrieval-miss":
        if evidence.get_setting("search.passages") == "shuffled":
            return [Remedy({"search.passages": "retrieved"}, "Give each query its own passages.")]
        return [Remedy({}, "Check that the index, its encoder and the corpus belong together.")]
    if cause == "prompts-solved" and not evidence.get_setting("filter.retire_after"):
        options.append(({"filter.retire_after": 1}, "Remove solved prompts from the dataset."))
    if cause == "no-diversity":
        if (
            evidence.get_number("sampling.top_k")
            or (evidence.get_number("sampling.top_p") or 1) < 1
        ):
            options.append(
                ({"sampling.top_k": 0, "sampling.top_p": 1.0}, "Sample from the full distribution.")
            )
        warmer = max(1.0, 1.25 * (evidence.get_number("sampling.temperature") or 0))
        options.append(
            (
                {"sampling.temperature": warmer},
                "Raise the sampling temperature for more diverse rollouts.",
            )
        )
    if size := evidence.get_number("batch.group_size"):
        options.append(
            (
                {"batch.group_size": 2 * int(size)},
                "Use larger groups, which have zero variance less often.",
            )
        )
    if cause == "prompts-too-hard":
        options.append(
            (
                {},
                "Add easier prompts, give partial credit, or warm-start the model with supervised "
                "training.",
            )
        )
    if refilling or evidence.get_setting("filter.strategy") == "zero_variance":
        advice = (
            "Turn off dynamic sampling to save its time. Zero-variance groups then stay in the "
            "batch, and give no gradient."
        )
        options.append(({"filter.strategy": "none"}, advice))
    return [Remedy(*option) for option in options]


def _check_unfilled_batch(evidence: Evidence) -> Finding | None:
    """The step under way has drawn prompts again and again, or gave up for that reason."""
    error, refills = evidence.get_final_error(), evidence.get_events("refill")
    gave_up = error is not None and "rounds" in error.details
    if not (latest := error if gave_up else next(reversed(refills), None)):
        return None
    rounds, required = latest.details.get("rounds", 0), latest.details.get("wanted")
    accepted_count = latest.details.get("accepted")
    completed_rows = evidence.read_rows(
        "SELECT 1 FROM steps WHERE step >= ? LIMIT 1", [latest.step]
    )
    # Each round draws at least a batch, so this is the least that was flat.
    share = (
        1 - accepted_count / (rounds * required)
        if rounds and required and accepted_count is not None
        else 0
    )
    starved = (
        rounds >= evidence.get_limits(StarvationLimits).rounds
        and share >= evidence.get_limits(StarvationLimits).share
    )
    if completed_rows or not (gave_up or starved):
        return None
    kept = (
        f"kept {accepted_count} of the {required} prompts needed"
        if required
        else "did not fill the batch"
    )
    evidence_lines = (
        [f"At least {share:.0%} of the groups had zero reward variance."] if share else []
    )
    return Finding(
        NAME,
        "critical" if gave_up else "warning",
        latest.step,
        latest.step,
        f"In step {latest.step}, {rounds} rounds of dynamic sampling {kept}.",
        None,
        evidence_lines + (["The trainer then stopped."] if gave_up else []),
        _suggest_fixes(evidence, None, refilling=True),
        signals=["refill_rounds", "rollout_seconds", "reward"],
    )


def _build_criterion(
    finding: Finding, signals: failure_criteria.Signals
) -> failure_criteria.FailureCriterion:
    if SIGNAL not in signals:
        return failure_criteria.build_midpoint_criterion(finding, signals)
    return failure_criteria.FailureCriterion(
        signal=SIGNAL, limit=StarvationLimits().share, window=failure_criteria.WINDOW
    )


def _compute_normalized_reward(evidence: Evidence, onset: int, last: int) -> float:
    """Return the mean reward over [`onset`, `last`], min-max scaled to [0, 1], or NaN if the range
    is zero or unknown.
    """
    reward = evidence.get_finite("reward")
    lowest, highest = progress.get_reward_range(evidence, reward)
    lowest, highest = (lowest, highest) if highest > lowest else (reward.min(), reward.max())
    return float(
        (select_steps(reward, onset, last).mean() - lowest) / ((highest - lowest) or np.nan)
    )


def _rule_out_causes(evidence: Evidence, finding: Finding) -> dict[str, object]:
    normalized_reward = _compute_normalized_reward(evidence, finding.onset_step, finding.last_step)
    failing = dict.fromkeys(
        ("prompts-too-hard", "reward-broken", "retrieval-miss"), normalized_reward > 0.5
    )
    closed = failing | {"prompts-solved": normalized_reward < 0.5}
    closed["retrieval-miss"] |= not evidence.uses_tools
    # Stored rollouts have said what they can.
    return dict.fromkeys(_TO_LOG, True) if finding.suspects else dict(closed)


RULE = Rule(
    NAME,
    "Zero-advantage starvation",
    EXPLANATION,
    check_run,
    kind="waste",
    harm=0.75,
    lasting=True,
    ruled_out=_rule_out_causes,
    causes={kind: meaning for kind, meaning in KINDS.items() if kind != "constant"},
    limits=StarvationLimits,
    leads_to=("waste", "reward-component", "entropy-explosion", "no-learning"),
    explains=lambda finding: ("discarded-groups", *_EXPLAINS.get(finding.cause or "", ())),
    to_log=_TO_LOG,
    directions={
        None: [("batch.group_size", "Larger groups have zero variance less often: raise {}.")]
    },
    build_criterion=_build_criterion,
)
