"""A loss or the KL jumps by orders of magnitude in one step."""

import pandas as pd

from diagnosis import failure_criteria, limits
from diagnosis.analyses import progress, updates
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, format_summary
from diagnosis.rule import Rule
from diagnosis.series import find_peak_step

NAME = "loss-spike"
EXPLANATION = """\
**Detects.** The policy loss, total loss, value loss or KL per token is `factor` times its recent \
magnitude, and at least `size`. It is `info` if the gradient norm is logged and stayed normal. A \
trainer's warning that it skipped a batch for its probability ratio counts too.

**Why it matters.** If no gradient norm is logged, this is the only sign of a gradient spike. A \
token with a negative advantage and a large probability ratio is not clipped, and k3 grows \
exponentially.

**Evidence.** Which of the quantities spiked in the first affected step.

**False alarms.** A loss that is near 0 by construction, as GRPO's is, if `size` is set too low.

**Fixes.** Bound the term that spiked, and log the gradient norm.
"""

CAUSES = {
    "importance-ratio": "the policy loss spiked, which indicates a very large probability ratio",
    "kl-term": "the KL estimate jumped",
    "value-loss": "the value loss jumped",
}
_CLAMP_KL = Remedy({"kl.clamp": 10.0}, "Clamp each token's k3.")


class LossSpikeLimits(limits.Limits, section=NAME):
    factor: float = limits.define_factor(
        100, "Multiple of the median size in the ten steps before."
    )
    size: float = limits.define_amount(1, "Smallest loss, or KL per token, that counts.")
    rare: float = limits.define_fraction(
        0.005, "Fraction of the steps up to which a run that learns may spike."
    )
    history: int = limits.define_count(3, "Steps that must come before a spike.")
    isolation: float = limits.define_factor(
        10, "Multiple of the steps just before and after, so that a ramp is no spike."
    )
    calm: float = limits.define_factor(
        5, "Multiple of its median below which the gradient norm counts as normal."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    limits, kl = evidence.get_limits(LossSpikeLimits), evidence.get_per_token("kl_k3")
    terms = {name: evidence.get_finite(name) for name in ("policy_loss", "value_loss", "loss")}
    terms |= {"kl_k3": kl} if len(kl) else {"kl_token": evidence.get_finite("kl_token", "kl")}
    if all(len(series) <= limits.history for series in terms.values()):
        return _check_skipped_batches(evidence) or NotAssessable(
            NAME, [f"{limits.history + 1} steps of loss"]
        )
    spikes: dict[str, pd.Series] = {}
    for name, series in terms.items():
        size = series.abs().loc[lambda s: s > 0]  # A step of zero-variance groups is no baseline.
        # A loss that climbs out of zero has not spiked, so the steps after it count as well.
        baseline = size.rolling(10, min_periods=limits.history).median().shift()
        after = size[::-1].rolling(5, min_periods=1).min().shift()[::-1].fillna(0)
        high = (
            (size > limits.factor * baseline)
            & (size >= limits.size)
            & (size > limits.isolation * after)
        )
        high &= (
            size > limits.isolation * size.shift().rolling(2).min()
        )  # The end of a ramp is no spike either.
        if high.any():
            spikes[name] = size.loc[high]
    if not spikes:
        return _check_skipped_batches(evidence)
    spike_steps = sorted({int(step) for series in spikes.values() for step in series.index})
    causes = {"policy_loss": "importance-ratio", "value_loss": "value-loss", "loss": None}
    large = evidence.get_limits(updates.UpdateLimits).large_ratio
    if evidence.get_signal("ratio_max").get(spike_steps[0], large) < large:
        causes["policy_loss"] = None
    spike_causes = [
        causes.get(name, "kl-term") for name, s in spikes.items() if spike_steps[0] in s.index
    ]
    cause = next(filter(None, spike_causes), None)
    norms = evidence.get_signal("grad_norm")
    calm = (norms.reindex(spike_steps) < limits.calm * norms.median()).all()
    rare = len(spike_steps) <= limits.rare * len(evidence.logged_steps)
    is_transient = (
        rare
        and progress.has_reward_improved(evidence)
        and progress.compare_reward_after(evidence, spike_steps[-1]) != -1
    )
    name = max(spikes, key=lambda name: spikes[name].max())
    peak = find_peak_step(spikes[name])
    return Finding(
        NAME,
        "info" if calm or is_transient else "warning",
        spike_steps[0],
        spike_steps[-1],
        format_summary(
            f"At step {peak}, {name} spiked to {terms[name].loc[peak]:.3g}",
            CAUSES.get(cause or ""),
        ),
        cause,
        [
            (
                f"{name} spiked in {len(series)} of {len(terms[name])} steps, first at step "
                f"{series.index[0]}; its median absolute value is "
                f"{terms[name].abs().median():.3g}."
            )
            for name, series in spikes.items()
        ]
        + (["The gradient norm stayed normal."] if calm else []),
        (updates.suggest_ratio_bounds(evidence) if "importance-ratio" in spike_causes else [])
        + ([_CLAMP_KL] if "kl-term" in spike_causes else [])
        + updates.suggest_lower_lr(evidence, "optimizer", 3),
        signals=[*spikes, "grad_norm"],
    )


def _check_skipped_batches(evidence: Evidence) -> Finding | None:
    """Classic TRL zeroes the loss of such a batch, so only its warning shows the spike."""
    if not (skip_events := evidence.get_events("warning", "ratio-skip")):
        return None
    max_ratio = max(float(event.details["value"]) for event in skip_events)
    return Finding(
        NAME,
        "warning",
        skip_events[0].step,
        skip_events[-1].step,
        f"From step {skip_events[0].step}, the trainer skipped batches whose mean "
        f"probability ratio was up to {max_ratio:.3g}.",
        "importance-ratio",
        [f"Steps with such a warning: {len(skip_events)}."],
        updates.suggest_lower_lr(evidence, "optimizer", 3),
    )


RULE = Rule(
    NAME,
    "Loss spike",
    EXPLANATION,
    check_run,
    kind="instability",
    harm=0.4,
    causes=CAUSES,
    limits=LossSpikeLimits,
    leads_to=("instability", "damage"),
    directions={None: [updates.LOWER_LR]},
    build_criterion=failure_criteria.build_spike_criterion,
)
