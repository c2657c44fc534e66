"""A resumed run trains at its checkpoint's learning rate, and not at its config's."""

from itertools import pairwise

import numpy as np
import pandas as pd

from diagnosis import failure_criteria, limits
from diagnosis.analyses import schedule
from diagnosis.analyses.schedule import LrSchedule
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotApplicable, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.series import count_missing_initial_steps

NAME = "ignored-rate"
EXPLANATION = """\
**Detects.** After a restart of an external trainer, the logged learning rate is outside the \
config's schedule. A log that begins after step 1 counts as a restart.

**Why it matters.** TRL and verl restore the learning rate with the optimizer and the scheduler, \
but print the new config. A changed learning rate then appears to have no effect.

**Evidence.** The logged learning rate against the config's constant, linear or cosine schedule \
with its warm-up, whether continued or restarted. Under any other schedule: a learning rate above \
the config's, or one that is unchanged although the config's changed. If only the first step is \
affected, it is `info`.

**False alarms.** A script that builds its own optimizer. A config from another launch, if the \
log has only the resumed part.

**Fixes.** `rollscope fork` on a recorded run applies the learning rate and keeps Adam's \
state. Manually, set `lr` and `initial_lr` in the optimizer's parameter groups and `base_lrs` in \
the scheduler after the checkpoint is loaded; in TRL, from a callback's `on_train_begin`. In \
verl, `actor.checkpoint.load_contents=[model]` applies the learning rate too, but resets Adam's \
state.
"""

HIGHER, LOWER = "kept-higher-rate", "kept-lower-rate"
CAUSES = {
    HIGHER: "the resume kept the checkpoint's higher learning rate",
    LOWER: "the resume kept the checkpoint's lower learning rate",
}
_FORK = (
    "On a run from rollscope record, rollscope fork applies the learning rate and keeps Adam's "
    "state."
)
_BY_HAND = (
    "Manually, after the checkpoint is loaded, set lr and initial_lr in the optimizer's "
    "parameter groups and base_lrs in the scheduler"
)
_WHERE = {
    "learning_rate": ", from a callback's on_train_begin.",
    "actor_rollout_ref.actor.optim.lr": (
        ". Or set actor_rollout_ref.actor.checkpoint.load_contents=[model], which resets Adam."
    ),
}
_FIRST_EPOCHS = "SELECT value FROM metrics WHERE name = 'epoch' ORDER BY step LIMIT 2"
_PRINTED_UNIT = 1e-3
"""Some consoles print three decimals."""


class IgnoredRateLimits(limits.Limits, section=NAME):
    apart: float = limits.define_factor(
        1.2, "Factor between the logged and the allowed learning rate."
    )
    steps: int = limits.define_count(
        3, "Logged steps that are compared, after the restart's first."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | NotApplicable | None:
    rates = evidence.get_finite("lr")
    if rates.empty:
        return NotAssessable(NAME, ["lr"])
    if not evidence.is_external and evidence.get_number("optimizer.lr") is not None:
        return NotApplicable(NAME, "Rollscope's trainer takes the learning rate from its config.")
    if not schedule.parse_schedule(evidence.get_settings_after(int(rates.index[-1]))):
        return NotAssessable(NAME, ["the config's learning rate"])
    starts = _list_restart_steps(evidence)
    outcomes = [
        _check_restart(evidence, rates.loc[:start], after, starts)
        for start, end in pairwise([*starts, evidence.horizon])
        if len(after := rates.loc[start + 1 : end].loc[lambda rate: rate > 0])
    ]
    findings = [outcome for outcome in reversed(outcomes) if isinstance(outcome, Finding)]
    findings.sort(key=lambda finding: finding.severity == "info")
    return next(iter(findings), None) or next(filter(None, outcomes), None)


def _list_restart_steps(evidence: Evidence) -> list[int]:
    """The last step before each restart, also where the log holds only what followed it."""
    starts, steps = {restart.step for restart in evidence.restarts}, evidence.logged_steps
    if evidence.imported.get("counted"):
        epochs = [row["value"] or 0 for row in evidence.read_rows(_FIRST_EPOCHS)]
        if len(epochs) == 2 and epochs[0] > 2.5 * (epochs[1] - epochs[0]) > 0:
            starts.add(0)
    elif (before := count_missing_initial_steps(steps)) and not any(
        start < steps[0] for start in starts
    ):
        starts.add(before)
    return sorted(starts)


def _check_restart(
    evidence: Evidence, before: pd.Series, after: pd.Series, starts: list[int]
) -> Finding | NotAssessable | None:
    limits, first = evidence.get_limits(IgnoredRateLimits), int(after.index[0])
    if not (new := schedule.parse_schedule(evidence.get_settings_after(first - 1))):
        return None
    old = None
    if len(before):
        old = schedule.parse_schedule(evidence.get_settings_after(int(before.index[-1]) - 1))
    if old and old.peak == new.peak:
        if not _is_off_schedule(evidence, before.iloc[-1:], old, starts):
            return None  # The config asks for what the checkpoint has.
        old = None  # It is a later launch's config, which says nothing of the steps before.
    # The first update may use the rate that was saved, even where the schedule is the new one.
    checked_rates = after.iloc[1 : 1 + limits.steps] if len(after) > 1 else after
    rate = float(checked_rates.iloc[0])
    if _is_off_schedule(evidence, checked_rates, new, starts):
        higher = rate > new.get_bounds(_count_steps_done(evidence, int(checked_rates.index[0])))[1]
        return _build_finding(evidence, new, old, before, after, HIGHER if higher else LOWER)
    at_peak = _is_close(rate, new.peak, limits.apart)
    if old and not at_peak and not _is_close(old.peak, new.peak, limits.apart**2):
        goes_on = all(_is_close(r, before.iloc[-1], limits.apart) for r in after.iloc[:2])
        if (
            goes_on
            and (new.shape is None or _count_steps_done(evidence, first) is None)
            and len(after) > 1
        ):
            cause = HIGHER if old.peak > new.peak else LOWER
            return _build_finding(evidence, new, old, before, after, cause)
    if after.iloc[0] > new.peak and _is_off_schedule(evidence, after.iloc[:1], new, starts):
        summary = f"Step {first} alone used the checkpoint's learning rate, {after.iloc[0]:.3g}."
        return Finding(NAME, "info", first, first, summary, HIGHER, signals=["lr"])
    if not (old or at_peak) and new.get_bounds(_count_steps_done(evidence, first)) == (0, new.peak):
        return NotAssessable(NAME, ["the config's schedule, and the step that it has reached"])
    return None


def _count_steps_done(evidence: Evidence, step: int, origin: int = 0) -> int | None:
    return None if evidence.imported.get("counted") else step - origin


def _is_off_schedule(
    evidence: Evidence, rates: pd.Series, lr_schedule: LrSchedule, starts: list[int]
) -> bool:
    """Whether every rate is outside the schedule, from whichever restart that is counted."""
    apart = evidence.get_limits(IgnoredRateLimits).apart
    units = rates / _PRINTED_UNIT
    rounding_error = _PRINTED_UNIT / 2 if np.allclose(units, units.round(), 0, 1e-9) else 0
    return not any(
        low / apart - rounding_error <= rate <= high * apart + rounding_error
        for step, rate in zip(rates.index.tolist(), rates, strict=True)
        for origin in (0, *starts)
        if origin < step
        for low, high in [lr_schedule.get_bounds(_count_steps_done(evidence, step, origin))]
    )


def _is_close(value: float, other: float, factor: float) -> bool:
    return other / factor <= value <= other * factor


def _build_finding(
    evidence: Evidence,
    new: LrSchedule,
    old: LrSchedule | None,
    before: pd.Series,
    after: pd.Series,
    cause: str,
) -> Finding:
    onset, example_index = int(after.index[0]), min(1, len(after) - 1)
    rate, shape = after.iloc[example_index], f", on a {new.shape} schedule" if new.shape else ""
    evidence_lines = [f"The config sets {new.key}={new.peak:g}{shape}."]
    evidence_lines += [
        f"At step {after.index[example_index]}, the logged learning rate is {rate:.3g}."
    ]
    if len(before):
        was = f", under {new.key}={old.peak:g}" if old else ""
        evidence_lines.append(f"Before the restart it was {before.iloc[-1]:.3g}{was}.")
    else:
        evidence_lines.append("The log holds only the steps after the restart.")
    can_fork = bool(evidence.read_rows("SELECT 1 FROM checkpoints LIMIT 1"))
    remedies = [
        Remedy({new.key: new.peak} if can_fork else {}, _FORK),
        Remedy({}, _BY_HAND + _WHERE.get(new.key, ".")),
    ]
    symptom = f"From step {onset}, the learning rate is {rate:.3g} and the config's is {new.peak:g}"
    summary, last = format_summary(symptom, CAUSES[cause]), int(after.index[-1])
    return Finding(
        NAME, "warning", onset, last, summary, cause, evidence_lines, remedies, signals=["lr"]
    )


def _build_criterion(
    finding: Finding, signals: failure_criteria.Signals
) -> failure_criteria.FailureCriterion:
    """The mean rate stays on the side where the checkpoint left it."""
    observed_rates, margin = signals["lr"].loc[finding.onset_step : finding.last_step], 1.1
    direction, factor = ("above", 1 / margin) if finding.cause == HIGHER else ("below", margin)
    limit = float(observed_rates.mean()) * factor
    return failure_criteria.FailureCriterion(
        signal="lr", direction=direction, limit=limit, window=len(observed_rates)
    )


RULE = Rule(
    NAME,
    "Ignored learning rate",
    EXPLANATION,
    check_run,
    kind="setting",
    harm=0.6,
    causes=CAUSES,
    limits=IgnoredRateLimits,
    leads_to=("instability", "no-learning"),
    lasting=True,
    build_criterion=_build_criterion,
    judges_training=False,
)
