"""Metric values that look like faults, but are expected."""

from collections.abc import Iterator

import pandas as pd

from diagnosis import limits
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable
from diagnosis.rule import Rule
from diagnosis.series import detect_trend

NAME = "normal-figures"
EXPLANATION = """\
**Detects.** A loss that is zero, negative or rising; a clip fraction of 0, or GSPO's high one; \
and a slightly negative KL to the old policy. It is always `info`.

**Why it matters.** Each of these is often reported as a bug, and none is one.

**Evidence.** The value, and the reason for it.

**False alarms.** None, since it never warns. A zero loss is not explained if the gradient is \
zero too, nor a rising loss unless it is mostly the KL term.

**Fixes.** Judge a run by its training and validation reward.
"""

_FACTORS = {"cispo": "a weighted log-probability", "sapo": "a gated ratio"}
_SIGNALS = ("loss", "policy_loss", "clip_fraction", "kl_old")
_KL_LOSS = """
    SELECT 'kl_loss' AS name, step, avg(kl_loss) AS value FROM {rows}
    WHERE isfinite(kl_loss) GROUP BY step"""


class ExpectedValueLimits(limits.Limits, section=NAME):
    steps: int = limits.define_count(3, "Steps that must be logged.")
    zero: float = limits.define_amount(0.0001, "Size below which a loss counts as 0.")
    largest_loss: float = limits.define_amount(1, "Size above which a loss is not explained.")
    tiny_kl: float = limits.define_amount(
        0.01, "Size up to which a negative KL to the old policy is normal."
    )
    correlation: float = limits.define_fraction(
        0.7, "Correlation of loss and KL from which the loss is mostly KL."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    longest_series = max((evidence.get_finite(name) for name in _SIGNALS), key=len)
    if longest_series.empty:
        return NotAssessable(NAME, ["loss"])
    if not (notes := list(_generate_notes(evidence))):
        return None
    signals, observations, reasons = map(list, zip(*notes, strict=True))
    summary = f"These values are expected, and need no action: {'; '.join(observations)}."
    first, last = int(longest_series.index[0]), int(longest_series.index[-1])
    return Finding(NAME, "info", first, last, summary, evidence=reasons, signals=signals)


def _generate_notes(evidence: Evidence) -> Iterator[tuple[str, str, str]]:
    limits = evidence.get_limits(ExpectedValueLimits)
    loss, norms = evidence.get_finite("loss", "policy_loss"), evidence.get_finite("grad_norm")
    name, has_gradient = str(loss.name), norms.empty or norms.any()
    on_policy = len(evidence.get_finite("reward", "kl_token", "clip_fraction")) > 0
    if (
        len(loss) >= limits.steps
        and has_gradient
        and on_policy
        and not evidence.get_setting("loss.function")
        and loss.abs().max() < limits.largest_loss
    ):
        zeros = loss.iloc[:3].loc[loss.abs() < limits.zero].index
        if len(zeros) and (norms.empty or (norms.reindex(zeros).dropna() > 0).all()):
            reason = "The advantages sum to 0 and the probability ratio is 1, so the loss is 0."
            has_measured_norm = norms.index.isin(zeros).any()
            reason += " Its gradient is not." if has_measured_norm else " Its gradient need not be."
            yield (
                name,
                "a loss of 0" + (" at first" if abs(loss.iloc[-1]) >= limits.zero else ""),
                reason,
            )
        if (loss < -limits.zero).any():
            factor = _FACTORS.get(str(evidence.get_setting("loss.kind")), "ratio")
            reason = (
                f"The policy loss is -advantage times {factor}, so its sign does not "
                "indicate progress."
            )
            yield name, "a negative loss", reason
        if detect_trend(loss) > 0 and _is_mostly_kl(evidence, loss):
            reason = (
                "The loss is mostly the KL term, which grows with the distance from the reference."
            )
            yield name, "a rising loss", reason
    clip_fraction = evidence.get_finite("clip_fraction")
    if len(clip_fraction) >= limits.steps and has_gradient and not clip_fraction.any():
        reason = (
            "With one update per batch, the probability ratio is exactly 1, so nothing is clipped."
        )
        if _has_several_updates(evidence):
            reason = (
                "The updates on a batch are too small to move a probability ratio beyond the "
                "clip range."
            )
        yield "clip_fraction", "a clip fraction of 0", reason
    if evidence.get_setting("loss.kind") == "gspo" and clip_fraction.any():
        reason = "GSPO clips whole responses, within a range about a thousand times narrower."
        yield "clip_fraction", f"a clip fraction of up to {clip_fraction.max():.2g}", reason
    if -limits.tiny_kl < evidence.get_finite("kl_old", "approx_kl_old").min() < 0:
        reason = (
            "This KL is to the policy before the update, not to the reference. It is near 0, "
            "so its k1 estimate can have either sign."
        )
        yield "kl_old", "a tiny negative KL to the old policy", reason


def _is_mostly_kl(evidence: Evidence, loss: pd.Series) -> bool:
    """By the weighted term where its weight is known, and else by how closely they move."""
    if loss.name != "loss" or evidence.get_setting("kl.placement") not in ("loss", None):
        return False
    term = evidence.read_series("updates", _KL_LOSS).get("kl_loss")
    term = evidence.get_finite("kl_token", "kl") if term is None else term
    if detect_trend(term) <= 0 or evidence.get_number("kl.coef") == 0:
        return False
    late, coef = loss.iloc[-max(2, len(loss) // 4) :], evidence.get_finite("kl_coef")
    if len(coef):
        return bool((coef * term).reindex(late.index).mean() > late.abs().mean() / 2)
    return bool(loss.corr(term) > evidence.get_limits(ExpectedValueLimits).correlation)


def _has_several_updates(evidence: Evidence) -> bool:
    counts = (evidence.get_number(f"batch.{key}") or 1 for key in ("epochs", "minibatches"))
    has_policy_moved = (evidence.get_finite("kl_old", "approx_kl_old").abs() > 1e-9).any()
    return bool(has_policy_moved or max(counts) > 1)


RULE = Rule(
    NAME,
    "Expected values",
    EXPLANATION,
    check_run,
    kind="record",
    harm=0,
    limits=ExpectedValueLimits,
    judges_training=False,
)
