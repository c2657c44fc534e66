"""Checks of whether updates were too large or too noisy, shared by several rules."""

from diagnosis import limits
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, Remedy
from diagnosis.series import find_peak_step, select_steps

CAUSES = {
    "small-batch": "each update averages over too few rollouts",
    "step-too-large": "a single update moved the policy too far",
    "no-kl-penalty": "no KL penalty keeps the policy near the reference",
}
TO_LOG = {
    "step-too-large": "the KL between the policy before and after each update",
    "small-batch": "the rollouts and tokens in each update",
}
RAISE_LENGTH_LIMIT = ("sampling.max_new_tokens", "Allow longer responses: raise {}.")
LOWER_LR = ("optimizer.lr", "Reduce the learning rate: lower {}.")
RAISE_KL_COEF = ("kl.coef", "Strengthen the KL penalty: raise {}.")
_SECOND_UPDATES = """
    SELECT step, max(approx_kl_old) FILTER (update_index = 1)
                 - max(approx_kl_old) FILTER (update_index = 0) AS moved
    FROM updates WHERE model = 'policy' AND step BETWEEN ? AND ? GROUP BY step
    HAVING moved NOT NULL ORDER BY moved DESC LIMIT 1"""
_SIZES = """
    SELECT max(len(rollout_ids)) AS rollouts, count(*) AS updates FROM updates
    WHERE model = 'policy' AND step = ?"""


class UpdateLimits(limits.Limits, section="updates"):
    step_leap: float = limits.define_amount(
        1, "Nats per token by which the KL to the reference must rise in one step."
    )
    leap: float = limits.define_amount(
        0.2, "Nats per token (k2) by which one update must move the policy."
    )
    few_rollouts: int = limits.define_count(
        8, "Rollouts per update up to which the batch counts as too small."
    )
    large_ratio: float = limits.define_factor(
        10, "Probability ratio from which the ratio counts as the cause."
    )
    steady: float = limits.define_fraction(
        0.25, "Relative change in length and entropy below which the policy counts as unchanged."
    )
    steady_gap: float = limits.define_amount(
        0.05, "Training-inference mismatch per token above which its change counts as well."
    )


def detect_kl_jump(evidence: Evidence, first: int, last: int) -> str | None:
    """Describe an update between steps `first` and `last` that moved the policy too far, if any."""
    limits = evidence.get_limits(UpdateLimits)
    for row in evidence.read_rows(_SECOND_UPDATES, [first, last]):
        kl_description = f"moved the policy by a KL (k2) of {row['moved']:.3g} nats per token"
        return (
            None
            if row["moved"] < limits.leap
            else f"The first update of step {row['step']} {kl_description}."
        )
    jumps = select_steps(evidence.get_per_token("kl").diff().dropna(), first, last)
    if not jumps.max() > limits.step_leap:
        return None
    return (
        f"The KL to the reference rose by {jumps.max():.3g} nats per token from the "
        f"previous step to step {find_peak_step(jumps)}."
    )


def has_kl_jump_before(evidence: Evidence, step: int) -> bool:
    """Return whether the step before `step` caused a jump in the KL to the reference."""
    return (
        evidence.get_per_token("kl").diff().get(step, 0)
        > evidence.get_limits(UpdateLimits).step_leap
    )


def is_policy_stable(evidence: Evidence, step: int) -> bool:
    """Return whether length, entropy and mismatch are stable across `step`.

    False if none is logged.
    """
    limits = evidence.get_limits(UpdateLimits)
    changes = []
    for name in ("response_length", "entropy"):
        series = evidence.get_finite(name)
        before, after = series.loc[: step - 1].iloc[-5:], series.loc[step:].iloc[:3]
        if len(before) and len(after) and before.median():
            changes.append(abs(after.median() / before.median() - 1))
    gap = evidence.get_finite("sampler_gap_abs")
    if gap.loc[step:].iloc[:3].median() > limits.steady_gap:
        changes.append(gap.loc[step:].iloc[:3].median() / gap.loc[: step - 1].median() - 1)
    return bool(changes) and max(changes) < limits.steady


def detect_small_batch(evidence: Evidence, step: int) -> str | None:
    rollouts = evidence.read_rows(_SIZES, [step])[0]["rollouts"]
    if not rollouts or rollouts > evidence.get_limits(UpdateLimits).few_rollouts:
        return None
    limit = evidence.get_number("optimizer.max_grad_norm")
    is_unclipped = evidence.get_setting("optimizer.lr") is not None and limit in (
        None,
        float("inf"),
    )
    return (
        f"Each update averages over only {rollouts} "
        f"rollouts{', without gradient clipping' if is_unclipped else ''}."
    )


def explain_degradation(
    evidence: Evidence, onset: int, last: int
) -> tuple[str | None, list[str], list[Remedy]]:
    """Return the cause, evidence lines and fixes for a policy that degraded from `onset`."""
    clues = {
        "step-too-large": detect_kl_jump(evidence, onset - 1, min(last, onset + 3)),
        "small-batch": detect_small_batch(evidence, onset),
        "no-kl-penalty": "kl.coef is 0." if evidence.get_number("kl.coef") == 0 else None,
    }
    cause = next((cause for cause, clue in clues.items() if clue), None)
    evidence_lines = [clue for clue in clues.values() if clue]
    is_single_update = evidence.read_rows(_SIZES, [onset])[0]["updates"] == 1
    if is_single_update and evidence.get_setting("loss.old_logp") != "sampler":
        evidence_lines.append(
            "With one update per batch, the probability ratio is 1, so loss.clip has no effect."
        )
    remedies = suggest_lower_lr(evidence, "optimizer", 10 if clues["step-too-large"] else 3)
    if clues["small-batch"]:
        larger = suggest_larger_batch(evidence)
        remedies = larger + remedies if cause == "small-batch" else remedies + larger
    coef = evidence.get_number("kl.coef")
    if coef is not None and evidence.get_setting("kl.reference"):
        stronger = Remedy(
            {"kl.coef": float(f"{4 * coef:.2g}") or 0.05}, "Strengthen the KL penalty."
        )
        remedies.insert(0 if cause == "no-kl-penalty" else len(remedies), stronger)
    return cause, evidence_lines, remedies


def suggest_longer_limit(evidence: Evidence) -> Remedy:
    limit = int(evidence.get_number("sampling.max_new_tokens") or 0)
    doubled_limit_overrides = (
        {"sampling.max_new_tokens": max(2 * limit, limit + 8)} if limit else {}
    )
    return Remedy(doubled_limit_overrides, "Raise the length limit, so that responses can finish.")


def suggest_larger_batch(evidence: Evidence) -> list[Remedy]:
    if not (groups := evidence.get_number("batch.groups")):
        return []
    overrides: dict[str, int | None] = {"batch.groups": 8 * int(groups)}
    if evidence.get_setting("batch.minibatch_size"):
        overrides = {"batch.minibatch_size": None}
    return [Remedy(overrides, "Average each update over more rollouts.")]


def suggest_ratio_bounds(evidence: Evidence) -> list[Remedy]:
    """Suggest bounds on the probability ratio that the run's loss supports.

    SAPO's is already bounded.
    """
    kind = evidence.get_setting("loss.kind")
    if kind == "cispo" and (cap := evidence.get_number("loss.cispo_cap") or 0) > 2:
        return [
            Remedy(
                {"loss.cispo_cap": 2.0},
                f"Lower the cap on importance weights, which is now {cap:g}.",
            )
        ]
    if kind in ("cispo", "sapo") or evidence.get_setting("loss.function"):
        return []
    if (evidence.get_number("loss.clip") or 0) > 1:
        return [Remedy({"loss.clip": 0.2, "loss.dual_clip": 3.0}, "Clip the probability ratio.")]
    if evidence.get_setting("loss.dual_clip") is None:
        return [
            Remedy(
                {"loss.dual_clip": 3.0},
                "Enable dual clipping, which bounds the loss of large probability ratios.",
            )
        ]
    return []


def suggest_lower_lr(evidence: Evidence, optimizer: str, divisor: int) -> list[Remedy]:
    if not (learning_rate := evidence.get_number(f"{optimizer}.lr")):
        return []
    return [
        Remedy(
            {f"{optimizer}.lr": float(f"{learning_rate / divisor:.2g}")},
            "Reduce the learning rate.",
        )
    ]


def rule_out_causes(evidence: Evidence, finding: Finding) -> dict[str, object]:
    limits = evidence.get_limits(UpdateLimits)
    update_kl = evidence.get_finite("approx_kl_old", "kl_old").abs()
    rollouts = (evidence.get_number("batch.groups") or 0) * (
        evidence.get_number("batch.group_size") or 1
    )
    rollouts = evidence.read_rows(_SIZES, [finding.onset_step])[0]["rollouts"] or rollouts
    return {
        "step-too-large": update_kl.any()
        and update_kl.loc[: finding.last_step].max() < limits.leap / 10,
        "small-batch": rollouts > limits.few_rollouts,
    }
