"""Attribution of the training-inference mismatch, logp_sampler - logp_old, to a cause."""

from typing import Any

from diagnosis import limits
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, Remedy
from diagnosis.series import detect_trend

CAUSES = {
    "padding-after-eos": "padding after the EOS token is included in the loss and the KL",
    "suppressed-stop": "a minimum length suppresses the EOS token during sampling",
    "truncated-sampling": (
        "top-k or top-p truncates the sampling distribution, but tokens are scored under the "
        "full one"
    ),
    "banned-ngrams": "a ban on repeated n-grams changes the sampling distribution",
    "temperature-mismatch": "tokens are sampled at one temperature and scored at another",
    "stale-sampler": "the inference engine used stale weights",
}
_REMEDIES = {
    "padding-after-eos": Remedy({}, "Mask every token after the first EOS token."),
    "suppressed-stop": Remedy(
        {"sampling.min_new_tokens": 0},
        "Remove the minimum length, so that the policy can emit EOS.",
    ),
    "truncated-sampling": Remedy(
        {"sampling.top_k": 0, "sampling.top_p": 1.0},
        "Sample from the full distribution, without top-k or top-p.",
    ),
    "banned-ngrams": Remedy(
        {"sampling.no_repeat_ngram_size": 0}, "Remove the ban on repeated n-grams."
    ),
    "temperature-mismatch": Remedy(
        {"loss.temperature": None}, "Compute log-probabilities at the sampling temperature."
    ),
    "stale-sampler": Remedy({}, "Sync the weights to the inference engine after every step."),
}
TO_LOG = {
    "padding-after-eos": "each token's KL, and whether it comes after the stop token",
    "suppressed-stop": "the minimum length, any banned tokens, and the KL by position",
    "truncated-sampling": "top-k, top-p, and the sampler's log-probability of each token",
    "temperature-mismatch": "the temperatures of sampling and of scoring",
    "stale-sampler": "the log-probability difference between the inference engine and the trainer",
}
CONSTRAINTS = ("truncated-sampling", "suppressed-stop", "banned-ngrams")
_GAP = """
    WITH earliest AS (
        SELECT coalesce($3, min(response_tokens) - 1) AS stop FROM rollouts
        WHERE kept AND finish_reason = 'stop' AND step BETWEEN $1 AND $2),
    gaps AS (
        SELECT *, logp_sampler::DOUBLE - logp_old AS gap, role <> 'padding' AS own FROM tokens
        WHERE trained AND step BETWEEN $1 AND $2 AND isfinite(gap))
    SELECT count(*) AS tokens, count(DISTINCT rollout_id) AS responses,
           coalesce(sum(gap), 0) AS gap, sum(kl) FILTER (isfinite(kl)) AS kl,
           coalesce(sum(gap) FILTER (NOT own), 0) AS padding,
           coalesce(sum(gap) FILTER (own AND sampler_temperature <> trainer_temperature), 0)
               AS tempered,
           coalesce(sum(gap) FILTER (own AND policy_version < step - 1), 0) AS lagging,
           coalesce(avg(greatest(-gap, 0)) FILTER (own), 0) AS below,
           avg(abs(gap)) FILTER (own) AS apart,
           avg(abs(logp_sampler - logp_ref)) FILTER (own) AS from_reference,
           corr(gap, logp_old) FILTER (own) AS correlation,
           avg(gap) FILTER (own AND position < stop) AS early,
           avg(gap) FILTER (own AND position >= stop) AS late,
           count(*) FILTER (own AND position < stop) AS early_tokens
    FROM gaps, earliest"""


class MismatchLimits(limits.Limits, section="sampler-gap"):
    steps: int = limits.define_count(8, "Steps whose tokens are read.")
    cause_share: float = limits.define_fraction(
        0.5, "Fraction of the mismatch that a cause must explain."
    )
    rounding: float = limits.define_amount(
        0.02, "Nats per token that numerical precision can explain."
    )
    frozen: float = limits.define_factor(
        20,
        "Factor by which the sampler must be closer to the reference than to the policy to "
        "count as never updated.",
    )
    one_sided: float = limits.define_factor(
        50, "Factor by which the mismatch must be one-sided to come from truncated sampling."
    )
    lag_growth: float = limits.define_factor(
        3, "Growth since step 1 that indicates a recorded policy lag."
    )
    stale_growth: float = limits.define_factor(
        10, "Growth since step 1 that indicates stale weights."
    )
    correlation: float = limits.define_fraction(
        0.5,
        "Correlation between the mismatch and the log-probability that indicates a temperature.",
    )


def measure_mismatch(evidence: Evidence, first: int, last: int) -> dict[str, Any]:
    """Return mismatch statistics of trained tokens in the last few steps of `first` to `last`."""
    steps = [max(first, last - evidence.get_limits(MismatchLimits).steps + 1), last]
    return evidence.read_rows(
        _GAP, [*steps, evidence.get_number("sampling.min_new_tokens") or None]
    )[0]


def attribute_mismatch(evidence: Evidence, statistics: dict[str, Any]) -> str | None:
    limits = evidence.get_limits(MismatchLimits)
    required = statistics["gap"] * limits.cause_share
    if required <= 0:
        return None
    if statistics["padding"] > required:
        return "padding-after-eos"
    if statistics["tempered"] > required:
        return "temperature-mismatch"
    if (
        statistics["from_reference"] is not None
        and statistics["from_reference"] < statistics["apart"] / limits.frozen
    ):
        return "stale-sampler"  # It still has the initial weights.
    # Removing tokens from the sampling distribution can only raise the others' probability.
    if statistics["below"] > max(limits.rounding / 4, statistics["apart"] / limits.one_sided):
        # A mismatch that precedes the first update is not due to lag.
        lagging = (
            statistics["lagging"] > required
            and measure_mismatch(evidence, 0, 1)["below"] < statistics["below"] / limits.lag_growth
        )
        return "stale-sampler" if lagging else _infer_unrecorded_cause(evidence, statistics)
    constraints = [c for c in list_configured_causes(evidence) if c in CONSTRAINTS]
    if len(constraints) == 1:
        return constraints[0]
    if not constraints and statistics["lagging"] > required:
        return "stale-sampler"
    if statistics["early"] is None or statistics["late"] is None:
        return None
    # A minimum length affects only early positions, and the other constraints affect all.
    is_suppressed = (statistics["early"] - statistics["late"]) * statistics[
        "early_tokens"
    ] > required
    if not constraints and statistics["late"] > limits.rounding:
        return "truncated-sampling"
    others = [cause for cause in constraints if cause != "suppressed-stop"] or [
        "truncated-sampling"
    ]
    return "suppressed-stop" if is_suppressed else others[0] if len(others) == 1 else None


def _infer_unrecorded_cause(evidence: Evidence, statistics: dict[str, Any]) -> str | None:
    """Infer stale weights or a temperature mismatch that the recorded settings do not show."""
    limits = evidence.get_limits(MismatchLimits)
    start = measure_mismatch(evidence, 0, 1)
    if not start["tokens"]:
        return None
    # They agreed before the first updates.
    if start["below"] < statistics["below"] / limits.stale_growth:
        return "stale-sampler"
    return "temperature-mismatch" if abs(start["correlation"] or 0) > limits.correlation else None


def list_configured_causes(evidence: Evidence) -> list[str]:
    """Return the causes that the run's settings make possible."""
    number = evidence.get_number
    scored_at = number("loss.temperature")
    uses = {
        "temperature-mismatch": scored_at and scored_at != number("sampling.temperature"),
        "truncated-sampling": (number("sampling.top_k") or 0) > 0
        or (number("sampling.top_p") or 1) < 1,
        "suppressed-stop": number("sampling.min_new_tokens"),
        "banned-ngrams": number("sampling.no_repeat_ngram_size"),
    }
    return [cause for cause, is_used in uses.items() if is_used]


def suggest_mismatch_fixes(evidence: Evidence, cause: str | None) -> list[Remedy]:
    if cause == "stale-sampler" and evidence.get_setting("asynchronous.enabled"):
        return [Remedy({"asynchronous.max_staleness": 0}, "Train only on on-policy rollouts.")]
    # Other sampling constraints add to the same mismatch, so they follow the main cause.
    others = list_configured_causes(evidence) if cause is None or cause in CONSTRAINTS else []
    return [_REMEDIES[name] for name in dict.fromkeys([*filter(None, [cause]), *others])]


def rule_out_causes(evidence: Evidence, finding: Finding) -> dict[str, object]:
    number, possible = evidence.get_number, list_configured_causes(evidence)
    has_sampling_cutoff = (
        number("sampling.top_k") is not None or number("sampling.top_p") is not None
    )
    gap = evidence.get_finite("sampler_gap_abs", "sampler_probability_gap", "sampler_gap")
    return {
        "truncated-sampling": has_sampling_cutoff and "truncated-sampling" not in possible,
        "suppressed-stop": number("sampling.min_new_tokens") == 0,
        "temperature-mismatch": number("sampling.temperature") == 1,
        "stale-sampler": len(gap) and detect_trend(gap.abs()) <= 0,
    }
