"""Training-inference mismatch: tokens are not sampled from the policy that is trained on them."""

import numpy as np
import pandas as pd

from diagnosis import limits
from diagnosis.analyses import logprob_mismatch
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, Suspect, format_summary
from diagnosis.rule import ANY_HARM, Rule
from diagnosis.series import find_interval_start, find_intervals, find_peak_step, select_steps

NAME = "sampler-mismatch"
EXPLANATION = """\
**Detects.** For three steps, or throughout a shorter run, the inference engine's \
log-probabilities differ from the trainer's by more than `gap` or `absolute_gap`, its \
probabilities by more than `probability_gap`, or the mean importance-sampling weight is far from \
1. Ten times the threshold is `critical`.

**Why it matters.** The policy gradient assumes on-policy samples. Without importance-sampling \
correction, a mismatch biases it. With correction, a large mismatch drives the weights, and so \
the gradient, toward 0.

**Evidence.** As for `negative-kl`. Without token data, a mismatch that starts near 0 and grows \
tenfold is attributed to stale weights, and one that is present from the start to a temperature \
other than 1.

**False alarms.** Top-k, top-p, a minimum length and corrected off-policy lag cause a mismatch by \
design. They are `info` until it is critical, or has tripled.

**Fixes.** Remove the cause, or apply truncated importance sampling (TIS).
"""

_WORST_TOKENS = """
    SELECT rollout_id, arg_max(position, abs(logp_sampler - logp_old)) AS position,
           max(abs(logp_sampler - logp_old)) AS gap
    FROM tokens WHERE trained AND step = ? GROUP BY rollout_id HAVING gap > 0
    ORDER BY gap DESC, rollout_id LIMIT 3"""
_IN_PROBABILITY = "sampler_probability_gap"
_UNITS = {"importance_weight": "nats", _IN_PROBABILITY: "in probability per token"}


class SamplerMismatchLimits(limits.Limits, section=NAME):
    gap: float = limits.define_amount(0.05, "Token mean of logp_sampler - logp_old that counts.")
    absolute_gap: float = limits.define_amount(
        0.15, "The same for its absolute value, which half precision alone takes to about 0.05."
    )
    probability_gap: float = limits.define_fraction(
        0.02, "The same for the probabilities themselves. verl calls up to 0.005 normal."
    )
    weight: float = limits.define_factor(
        2, "Factor between the mean importance weight and 1 that counts."
    )
    steps: int = limits.define_count(3, "Consecutive steps.")
    critical: float = limits.define_factor(10, "Multiple of the limit from which it is critical.")
    stale_growth: float = limits.define_factor(
        10, "Growth from near 0 that, without tokens, points to stale weights."
    )
    steady: float = limits.define_factor(
        3, "Growth below which a mismatch caused by the settings is `info`."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    limits = evidence.get_limits(SamplerMismatchLimits)
    weight = evidence.get_finite("importance_weight")
    measures = [
        ("sampler_gap_abs", evidence.get_finite("sampler_gap_abs"), limits.absolute_gap),
        ("sampler_gap", evidence.get_per_token("sampler_gap").abs(), limits.gap),
        ("importance_weight", weight.clip(1e-30).map(np.log).abs(), np.log(limits.weight)),
        (_IN_PROBABILITY, evidence.get_finite(_IN_PROBABILITY), limits.probability_gap),
    ]
    if all(series.empty for _, series, _ in measures):
        return NotAssessable(NAME, ["sampler_gap"])
    for signal, series, limit in measures:
        if intervals := find_intervals(series > limit, min(limits.steps, len(series))):
            return _build_finding(
                evidence, signal, series, limit, intervals[0][0], intervals[-1][1]
            )
    return None


def _build_finding(
    evidence: Evidence, signal: str, series: pd.Series, limit: float, first: int, last: int
) -> Finding:
    limits = evidence.get_limits(SamplerMismatchLimits)
    onset = find_interval_start(series > limit / 2, first)
    peak_step = find_peak_step(select_steps(series, first, last))
    peak, start = series.loc[peak_step], series.iloc[0]
    mismatch_statistics = logprob_mismatch.measure_mismatch(evidence, onset, peak_step)
    cause = logprob_mismatch.attribute_mismatch(evidence, mismatch_statistics)
    if not mismatch_statistics["tokens"] and start < min(limit / 2, peak / limits.stale_growth):
        cause = "stale-sampler"
    elif (
        not mismatch_statistics["tokens"]
        and start > limit
        and evidence.get_number("sampling.temperature") not in (None, 1)
    ):
        cause = "temperature-mismatch"
    is_corrected = evidence.get_setting("loss.behaviour_weight") in ("mask", "truncate")
    is_corrected |= evidence.get_setting("loss.old_logp") == "sampler"
    declared = (
        cause == "stale-sampler" and evidence.get_setting("asynchronous.enabled") and is_corrected
    )
    steady = series.iloc[-3:].median() < limits.steady * max(limit, series.iloc[:3].median())
    by_design = declared or (cause in logprob_mismatch.CONSTRAINTS and steady)
    evidence_lines = [
        f"The mismatch was {start:.3g} at step {series.index[0]}, and largest at step {peak_step}."
    ]
    if (weight := evidence.get_finite("importance_weight").get(peak_step)) is not None:
        evidence_lines.append(
            f"The mean importance-sampling weight was then {weight:.3g}; it is 1 without a "
            "mismatch."
        )
    if cause and not mismatch_statistics["tokens"]:
        evidence_lines.append(
            "The cause is the most likely one, but the run has no token data to confirm it."
        )
    if cause is None and start > limit:
        evidence_lines.append(
            "It is present from the first step: compare the precision and kernels of the trainer "
            "and the inference engine."
        )
    remedies = logprob_mismatch.suggest_mismatch_fixes(evidence, cause)
    if not is_corrected:
        overrides = {"loss.behaviour_weight": "truncate", "loss.behaviour_cap": 2.0}
        remedies.append(
            Remedy(overrides, "Correct for the mismatch with truncated importance sampling (TIS).")
        )
    unit = _UNITS.get(signal, "nats per token")
    return Finding(
        NAME,
        "critical" if peak > limits.critical * limit else "info" if by_design else "warning",
        onset,
        last,
        format_summary(
            f"From step {onset}, the training-inference mismatch reached {peak:.3g} {unit}",
            logprob_mismatch.CAUSES.get(cause or ""),
        ),
        cause,
        evidence_lines,
        remedies,
        signals=[signal, "importance_weight", "grad_norm", "reward"],
        suspects=[
            Suspect(
                peak_step,
                row["rollout_id"],
                f"log-probability difference of {row['gap']:.3g} nats",
                row["position"],
            )
            for row in evidence.read_rows(_WORST_TOKENS, [peak_step])
        ],
    )


RULE = Rule(
    NAME,
    "Training-inference mismatch",
    EXPLANATION,
    check_run,
    kind="mismatch",
    harm=0.7,
    lasting=True,
    ruled_out=logprob_mismatch.rule_out_causes,
    causes=logprob_mismatch.CAUSES,
    limits=SamplerMismatchLimits,
    leads_to=ANY_HARM,
    to_log=dict(list(logprob_mismatch.TO_LOG.items())[2:]),
)
