"""One reward component falls, or is never earned."""

import re

import pandas as pd

from diagnosis import limits
from diagnosis.evidence import Evidence
from diagnosis.findings import SEVERITIES, Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.series import compute_rolling_median, detect_drift, detect_trend, estimate_noise_std

NAME = "reward-component"
EXPLANATION = """\
**Detects.** A reward component that loses the fraction `share` of its best level while the total \
rises, or that is constant at 0 or below for the whole run. It is a `warning` if the component's \
name indicates correctness, or if a falling component was a fifth of the total. Otherwise it is \
`info`.

**Why it matters.** The policy trades the component that matters for an easier one, and the total \
reward hides that.

**Evidence.** Each component's level before and after, from `reward_components` or from signals \
named `reward/NAME`.

**False alarms.** A shaping bonus that is meant to decay. A penalty that is never incurred.

**Fixes.** Grant the easy components only with a correct answer. Test a constant component \
on a response that should earn it.
"""

CAUSES = {
    "traded-away": "the policy trades it for other components",
    "stuck": "it is constant, so it gives no learning signal",
}
_CORRECTNESS = re.compile(
    r"acc|correct|answer|exact|succe|solved|pass|outcome|task|f1|^em$|equation|solution|result"
    r"|math|verif|test|exec|sql|code|number|iou",
    re.I,
)
_FORM = re.compile(r"format|penalt|tag|length|xml|count", re.I)


class RewardComponentLimits(limits.Limits, section=NAME):
    share: float = limits.define_fraction(
        0.5, "Fraction of its best level that a component must lose."
    )
    steps: int = limits.define_count(
        10, "Steps without any change before a component counts as stuck."
    )
    noise: float = limits.define_amount(5, "Multiple of its step-to-step noise that it must lose.")
    large: float = limits.define_fraction(0.2, "Fraction of the total from which any part matters.")


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    components = evidence.get_components()
    required_steps = evidence.get_limits(RewardComponentLimits).steps
    if not components:
        return NotAssessable(NAME, ["reward_components"])
    total = evidence.get_finite("reward")
    total = total if len(total) else pd.DataFrame(components).sum(axis=1)
    findings = [
        finding
        for name, series in components.items()
        if (
            finding := _check_falling(evidence, name, series, total)
            or _check_constant(name, series, required_steps)
        )
    ]
    if not findings:
        return (
            None
            if len(total) >= required_steps
            else NotAssessable(NAME, [f"{required_steps} steps of reward"])
        )
    findings.sort(key=lambda f: (-SEVERITIES.index(f.severity), not _is_correctness(f.signals[0])))
    findings[0].evidence.extend(other.summary for other in findings[1:])
    return findings[0]


def _is_correctness(name: str) -> bool:
    return bool(_CORRECTNESS.search(name.removeprefix("reward/"))) and not _FORM.search(name)


def _check_falling(
    evidence: Evidence, name: str, component: pd.Series, total: pd.Series
) -> Finding | None:
    limits = evidence.get_limits(RewardComponentLimits)
    if detect_trend(total) <= 0 or detect_trend(component) > 0:
        return None
    smooth = compute_rolling_median(component)
    running_max = component.rolling(3, min_periods=2).median().cummax().bfill()
    required_drop = (limits.share * running_max).clip(limits.noise * estimate_noise_std(component))
    flags = (smooth < (running_max - required_drop).reindex(smooth.index)) & (
        running_max.reindex(smooth.index) > 0
    )
    if not (drift_result := detect_drift(component, flags, running_max)) or drift_result.recovered:
        return None
    large = drift_result.before > total.loc[: drift_result.onset].abs().median() * limits.large
    return Finding(
        NAME,
        "warning" if large or _is_correctness(name) else "info",
        drift_result.onset,
        drift_result.last,
        format_summary(
            f"From step {drift_result.onset}, the reward component {name} fell from "
            f"{drift_result.before:.3g} to {drift_result.extreme:.3g} while the total reward rose",
            CAUSES["traded-away"],
        ),
        "traded-away",
        [
            f"The total reward went from {total.iloc[:3].median():.3g} to "
            f"{total.iloc[-3:].median():.3g}."
        ],
        [
            Remedy(
                {},
                f"Increase the weight of {name}, or grant the other components only together "
                "with it.",
            )
        ],
        signals=[f"reward/{name}", "reward", "response_length"],
    )


def _check_constant(name: str, component: pd.Series, steps: int) -> Finding | None:
    if len(component) < steps or component.nunique() > 1 or component.iloc[0] > 0:
        return None
    if component.iloc[0] == 0 and "penalt" in name.lower():
        return None
    return Finding(
        NAME,
        "warning" if _is_correctness(name) else "info",
        int(component.index[0]),
        int(component.index[-1]),
        format_summary(
            f"The reward component {name} is {component.iloc[0]:g} in every step", CAUSES["stuck"]
        ),
        "stuck",
        remedies=[Remedy({}, f"Test {name} on a response that should earn it.")],
        signals=[f"reward/{name}", "reward"],
    )


RULE = Rule(
    NAME,
    "Reward component",
    EXPLANATION,
    check_run,
    kind="damage",
    explains=lambda finding: ["shrinking"] if finding.cause == "traded-away" else [],
    harm=0.6,
    onset_offset=2,
    causes=CAUSES,
    limits=RewardComponentLimits,
    leads_to=("length-drift", "entropy-collapse", "overfitting"),
)
