"""The gradient norm leaves its own healthy range."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from diagnosis import failure_criteria, limits
from diagnosis.analyses import progress, updates
from diagnosis.analyses.gradient import (
    BASELINE_STEPS,
    SIGNALS,
    compute_baseline_norms,
    drop_zero_variance_steps,
    suggested_clip,
)
from diagnosis.evidence import Evidence
from diagnosis.findings import (
    SEVERITIES,
    Finding,
    NotAssessable,
    Remedy,
    Severity,
    Suspect,
    format_summary,
)
from diagnosis.rule import ANY_HARM, Rule
from diagnosis.series import find_interval_start, find_intervals, find_peak_step, select_steps

NAME = "gradient-blowup"
EXPLANATION = """\
**Detects.** A gradient norm, before clipping, that spikes, ramps up, shifts to a new level, is \
not finite, or is huge from the start. The baseline is the running minimum of the median of all \
earlier steps, so a gradual ramp cannot move it. It excludes steps with no gradient or only \
zero-variance groups. The onset is the step at which the norm passed three times the baseline. A \
separate critic is checked too. Rare isolated spikes with no known cause and no effect on the \
reward are `info`.

**Why it matters.** Without clipping, one such update can destroy the policy. With clipping, the \
update is still dominated by a few tokens.

**Evidence.** What else changed in the first affected step, most upstream first: one reward, the \
minibatch size, the policy after a single update, the probability ratio, the KL term, the value \
loss. Gradient norms by loss term take priority if they were recorded. A level shift with none of \
these is a change of loss scale. `rollscope replay` measures each rollout's contribution to the \
gradient.

**False alarms.** A run whose first gradients are unusually small. A loss that is summed over \
very many tokens can exceed `absolute`.

**Fixes.** The fix for the cause. Then clip at twice the healthy median, or lower the \
learning rate.
"""

_LAYER = """
    SELECT name, grad_norm FROM grad_norms WHERE step = ? AND model = ? AND kind = 'layer'
    ORDER BY grad_norm DESC LIMIT 1"""
CAUSES = {
    "reward-outlier": "one reward is an extreme outlier",
    "small-batch": "the update averaged over too few rollouts",
    "step-too-large": "a single update moved the policy too far",
    "importance-ratio": "some tokens' probability ratios grew without bound",
    "kl-term": "the KL term dominates the loss",
    "value-loss": "the value loss dominates the loss",
    "loss-scale-change": "the scale of the loss changed abruptly",
}
_TO_LOG = {
    "reward-outlier": "the lowest and highest advantage",
    "kl-term": "the largest KL of any token",
    "importance-ratio": "the largest probability ratio",
    "value-loss": "the gradient norm of each loss term",
    "loss-scale-change": "the loss's divisor, and the library versions",
    **updates.TO_LOG,
}
_TERM_CAUSES = {"kl": "kl-term", "value": "value-loss"}
_SCORES = """
    WITH scores AS (
        SELECT step, coalesce(score, reward) AS score FROM rollouts
        WHERE kept AND step BETWEEN $1 - 20 AND $2 AND isfinite(coalesce(score, reward))),
    earlier AS (
        SELECT median(score) AS centre, quantile_cont(abs(score), 0.95) AS size
        FROM scores WHERE step < $1 OR $1 <= 1)
    SELECT arg_max(score, abs(score - centre)) AS score, any_value(size) AS size,
           avg((abs(score - centre) > $3 * size)::INT) AS share
    FROM scores, earlier WHERE step = $2"""
_UPDATES = """
    SELECT *, len(rollout_ids) AS rollouts FROM updates WHERE step = ? AND model = ?
    ORDER BY grad_norm DESC, update_index LIMIT 1"""
_MEDIAN_TOKENS = """
    SELECT median(tokens) AS tokens FROM (
        SELECT max(tokens) AS tokens FROM updates
        WHERE step BETWEEN $1 - 20 AND $1 GROUP BY step)"""
_TERMS = """
    SELECT name, grad_norm FROM grad_norms
    WHERE step = ? AND model = ? AND update_index = ? AND kind = 'term' ORDER BY grad_norm DESC"""
_ROLLOUTS = """
    SELECT rollout_id, {measure} AS value FROM rollouts WHERE kept AND step = $1 AND value NOT NULL
        AND coalesce(list_contains($2::BIGINT[], rollout_id), true)
    ORDER BY abs(value) DESC, rollout_id LIMIT 3"""
# Errors of the other sign than the batch's pull against the gradient.
_VALUE_ERRORS = """
    WITH errors AS (
        SELECT rollout_id, sum(value - value_target) AS value FROM tokens
        WHERE trained AND step = $1 AND coalesce(list_contains($2::BIGINT[], rollout_id), true)
        GROUP BY rollout_id)
    FROM errors WHERE value NOT NULL
    ORDER BY value * sign(sum(value) OVER ()) DESC, rollout_id LIMIT 3"""


class BlowupLimits(limits.Limits, section=NAME):
    factor: float = limits.define_factor(
        10,
        "Multiple of the baseline norm that must be reached in three steps. In fewer, the "
        "severity is `info`.",
    )
    spike: float = limits.define_factor(20, "Multiple that counts in a single step.")
    shift: float = limits.define_factor(
        4, "Multiple that counts if it is reached at once and held for five steps."
    )
    critical: float = limits.define_factor(100, "Multiple from which it is critical.")
    absolute: float = limits.define_amount(10000, "A baseline norm that is too large for any run.")
    rare: float = limits.define_fraction(
        0.02, "Fraction of the steps up to which isolated spikes are `info`."
    )
    harmless: float = limits.define_factor(1000, "Multiple up to which they are.")
    passed_steps: int = limits.define_count(50, "Steps that the run must have for that.")
    onset: float = limits.define_factor(3, "Multiple of the baseline norm that dates the onset.")
    held_steps: int = limits.define_count(5, "Steps for which a new level must hold.")
    recurrences: int = limits.define_count(
        3, "Steps above `factor`, within ten, that make a warning."
    )
    jump: float = limits.define_factor(
        10, "Multiple of its baseline by which a reward, loss term or KL coefficient must jump."
    )
    rescaled: float = limits.define_factor(
        3, "Growth of the rewards' std that counts as a change of scale."
    )
    outlier_share: float = limits.define_fraction(
        0.25, "Fraction of a step's rewards up to which extreme ones are outliers."
    )
    remainder: float = limits.define_factor(
        8, "Factor by which a minibatch must be smaller than the median."
    )
    kl_weight: float = limits.define_amount(
        0.2, "Weighted KL loss below which it cannot dominate the policy loss."
    )


@dataclass(frozen=True)
class _Blowup:
    shape: str
    severity: Severity
    onset: int
    first: int
    """The first step past the limit."""
    last: int
    baseline: float


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    blowups = [(model, shape) for model in SIGNALS if (shape := _detect_blowup(evidence, model))]
    if blowups:
        return _build_finding(
            evidence, *max(blowups, key=lambda f: SEVERITIES.index(f[1].severity))
        )
    norms = evidence.get_signal("grad_norm")
    if norms.empty:
        return NotAssessable(NAME, ["grad_norm"])
    if (drop_zero_variance_steps(evidence, norms) > 0).sum() <= BASELINE_STEPS:
        return NotAssessable(NAME, [f"{BASELINE_STEPS + 1} steps with a grad_norm above 0"])
    return None


def _detect_blowup(evidence: Evidence, model: str) -> _Blowup | None:
    limits, norms = evidence.get_limits(BlowupLimits), evidence.get_signal(SIGNALS[model])
    norms = norms.loc[norms != 0].fillna(np.inf)
    if norms.empty:
        return None
    start, end = int(norms.index[0]), int(norms.index[-1])
    if limits.absolute < norms.iloc[: limits.held_steps].median() < np.inf:
        return _Blowup("huge from the start", "critical", start, start, end, np.nan)
    baseline, is_infinite = compute_baseline_norms(evidence, model), norms == np.inf
    ratio = (norms / baseline).mask(is_infinite, np.inf)
    high = ratio > limits.factor
    # Lone small spikes long before do not date the blowup.
    recurs = high[::-1].rolling(10, min_periods=1).sum()[::-1] >= limits.recurrences
    serious = high & (recurs | (ratio > limits.spike))
    shift = _find_level_shift(drop_zero_variance_steps(evidence, norms), limits)
    if shift is not None and not serious.loc[: shift - 1].any():
        baseline_value = float(
            drop_zero_variance_steps(evidence, norms).loc[: shift - 1].iloc[-10:].median()
        )
        last = int(norms.index[norms > min(limits.onset, limits.shift) * baseline_value][-1])
        shape, onset, first = "a level shift", shift, shift
    elif high.any():
        first = int(norms.index[serious if serious.any() else high][0])
        baseline_value = float(baseline.loc[first])
        is_elevated = is_infinite | (norms > limits.onset * baseline_value)
        onset = find_interval_start(is_elevated, first)
        last = int(norms.index[is_infinite | (norms > limits.factor * baseline_value)][-1])
        is_persistent = is_elevated.loc[first:].iloc[: limits.held_steps].mean() > 0.5
        shape = "a ramp" if is_persistent and onset < first else "a spike"
    else:
        return None
    severity = "warning" if shift or high.sum() >= limits.recurrences or serious.any() else "info"
    critical = not norms.loc[first:].max() < limits.critical * baseline_value
    return _Blowup(shape, "critical" if critical else severity, onset, first, last, baseline_value)


def _find_level_shift(norms: pd.Series, limits: BlowupLimits) -> int | None:
    """The first step at which the norm jumps to a level, and stays near it."""
    before = norms.rolling(10, min_periods=BASELINE_STEPS).median().shift()
    before = before.clip(norms.expanding().median().shift())
    ahead = norms[::-1].rolling(limits.held_steps)
    level, lowest, highest = (s[::-1] for s in (ahead.median(), ahead.min(), ahead.max()))
    halfway = (before * level) ** 0.5
    is_sustained = (
        (level > limits.shift * before) & (lowest > halfway) & (highest < limits.onset * level)
    )
    sudden = (norms.shift() < halfway / 1.3) & (norms > level / 2)
    return int(norms.index[is_sustained & sudden][0]) if (is_sustained & sudden).any() else None


def _is_harmless(evidence: Evidence, blowup: _Blowup, norms: pd.Series) -> bool:
    """Return whether `blowup` is a few isolated past spikes that did not affect the reward."""
    limits, steps = evidence.get_limits(BlowupLimits), evidence.logged_steps
    is_isolated = not find_intervals(~(norms < limits.factor * blowup.baseline), 2)
    spikes = (norms > limits.factor * blowup.baseline).sum()
    has_stayed_bounded = (
        len(steps) >= limits.passed_steps and norms.max() < limits.harmless * blowup.baseline
    )
    if not (is_isolated and has_stayed_bounded and spikes <= max(1, limits.rare * len(steps))):
        return False
    later, soon = (
        progress.compare_reward_after(evidence, blowup.onset, soon) for soon in (False, True)
    )
    return later == 1 or (
        soon in (0, 1) and (spikes == 1 or progress.has_reward_improved(evidence))
    )


def _build_finding(evidence: Evidence, model: str, blowup: _Blowup) -> Finding:
    norms = select_steps(evidence.get_signal(SIGNALS[model]), blowup.first, blowup.last)
    peak_step = find_peak_step(norms.fillna(-1))
    size = "was NaN" if np.isnan(norms.loc[peak_step]) else f"reached {norms.loc[peak_step]:.3g}"
    symptom = f"The {model}'s gradient norm {size} at step {peak_step}"
    if np.isfinite(blowup.baseline):
        symptom += f", against a typical value of {blowup.baseline:.3g}"
    is_level_shift = blowup.shape == "a level shift"
    cause, evidence_lines = _explain_cause(
        evidence, model, blowup.onset, blowup.first, is_level_shift
    )
    if cause is None and peak_step != blowup.first:  # The largest spike has the clearest signs.
        cause, evidence_lines = _explain_cause(
            evidence, model, blowup.onset, peak_step, is_level_shift
        )
    # A norm that only returns to its initial value is high only because later norms shrank.
    initial_norms = (
        evidence.get_finite(SIGNALS[model]).loc[: blowup.onset - 1].iloc[:BASELINE_STEPS]
    )
    familiar = (
        norms.max(skipna=False) < evidence.get_limits(BlowupLimits).onset * initial_norms.median()
    )
    is_transient = familiar or (not cause and _is_harmless(evidence, blowup, norms))
    trend_description = (
        f"It {'was' if is_transient else 'is'} {blowup.shape}"
        if np.isfinite(norms.iloc[0])
        else "It became NaN or infinite"
    )
    trend_description += (
        f", from step {blowup.onset}" if blowup.shape != "huge from the start" else ""
    )
    if blowup.last > blowup.first:
        trend_description += f", and was last above its threshold at step {blowup.last}"
    for layer in evidence.read_rows(_LAYER, [peak_step, model]):
        evidence_lines.append(
            f"At step {peak_step}, the layer with the largest gradient norm is {layer['name']}: "
            f"{layer['grad_norm']:.3g}."
        )
    return Finding(
        NAME,
        "info" if is_transient else blowup.severity,
        blowup.onset,
        blowup.last,
        format_summary(symptom, CAUSES.get(cause or "")),
        cause,
        [f"{trend_description}.", *evidence_lines],
        suggest_fixes(evidence, model, cause, blowup.onset, blowup.first),
        [
            SIGNALS[model],
            "loss",
            "kl_coef" if _detect_coef_runaway(evidence, blowup.first) else "kl",
        ],
        suspects=_select_suspects(evidence, model, blowup.first),
    )


def _explain_cause(
    evidence: Evidence, model: str, onset: int, step: int, shifted: bool
) -> tuple[str | None, list[str]]:
    """Return the cause and all evidence lines.

    An upstream cause takes priority, as it affects the rest.
    """
    update = next(iter(evidence.read_rows(_UPDATES, [step, model])), {})
    terms = evidence.read_rows(_TERMS, [step, model, update.get("update_index", -1)])
    clues = {
        "reward-outlier": None if shifted else detect_reward_outlier(evidence, onset, step),
        "small-batch": _detect_small_minibatch(evidence, update, step),
        "step-too-large": updates.detect_kl_jump(evidence, onset - 1, step),
        "importance-ratio": _detect_large_ratio(evidence, update, step)
        if model == "policy"
        else None,
        "kl-term": _detect_kl_term(evidence, update, onset, step) if model == "policy" else None,
        "value-loss": _detect_value_loss(evidence, model, onset, step),
    }
    evidence_lines = [clue for clue in clues.values() if clue]
    if terms:
        norms = ", ".join(f"{term['name']} {term['grad_norm']:.3g}" for term in terms)
        evidence_lines.append(f"The gradient norms by loss term at step {step} are: {norms}.")
        largest = _TERM_CAUSES.get(terms[0]["name"].removesuffix("_loss"))
        clues |= {cause: cause == largest for cause in _TERM_CAUSES.values()}
        if largest:
            clues["importance-ratio"] = None
    if controller_note := _detect_coef_runaway(evidence, step):
        evidence_lines.append(controller_note)
    cause = next((cause for cause, clue in clues.items() if clue), None)
    if shifted and not controller_note:
        rewards_grew = _detect_jump(
            evidence.get_finite("reward_std"),
            onset,
            step,
            evidence.get_limits(BlowupLimits).rescaled,
        )
        # A new scale of the rewards is also a new scale of the value targets.
        if (rewards_grew or evidence.get_restart_before(onset)) and cause in (None, "value-loss"):
            return "loss-scale-change", evidence_lines
        if cause is None and updates.is_policy_stable(evidence, onset):
            return "loss-scale-change", evidence_lines
    if cause is None and (small_batch_result := updates.detect_small_batch(evidence, step)):
        return "small-batch", [*evidence_lines, small_batch_result]
    return cause, evidence_lines


def _detect_jump(
    series: pd.Series, onset: int, step: int, factor: float
) -> tuple[float, float] | None:
    """Return the value at `step` and the pre-`onset` baseline, if their ratio exceeds `factor`."""
    baseline_value, value = series.loc[: onset - 1].iloc[-20:].abs().median(), series.get(step)
    return (
        (value, baseline_value)
        if value is not None and abs(value) > factor * baseline_value > 0
        else None
    )


def detect_reward_outlier(evidence: Evidence, onset: int, step: int) -> str | None:
    limits = evidence.get_limits(BlowupLimits)
    row = evidence.read_rows(_SCORES, [onset, step, limits.jump])[0]
    if row["share"] is not None and row["size"]:
        evidence_line = (
            f"One rollout has a score of {row['score']:.3g}, while the 95th percentile of "
            f"earlier absolute scores is {row['size']:.3g}."
        )
        return evidence_line if 0 < row["share"] <= limits.outlier_share else None
    for name in ("reward_max", "reward_min", "reward_std"):
        if jump := _detect_jump(evidence.get_finite(name), onset, step, limits.jump):
            return f"At step {step}, {name} is {jump[0]:.3g}, against a baseline of {jump[1]:.3g}."
    return None


def _get_baseline_score(evidence: Evidence, onset: int) -> float | None:
    return evidence.read_rows(_SCORES, [onset, onset, evidence.get_limits(BlowupLimits).jump])[0][
        "size"
    ]


def _detect_small_minibatch(evidence: Evidence, update: dict[str, Any], step: int) -> str | None:
    baseline_value = evidence.read_rows(_MEDIAN_TOKENS, [step])[0]["tokens"]
    if (
        not (update.get("tokens") and baseline_value)
        or update["tokens"] > baseline_value / evidence.get_limits(BlowupLimits).remainder
    ):
        return None
    return (
        f"Update {update['update_index']} of step {step} averaged over "
        f"{update['tokens']} tokens, against a median of {baseline_value:.0f}."
    )


def _detect_large_ratio(evidence: Evidence, update: dict[str, Any], step: int) -> str | None:
    ratio = update.get("ratio_max") or evidence.get_signal("ratio_max").get(step)
    if ratio is None or ratio < evidence.get_limits(updates.UpdateLimits).large_ratio:
        return None
    return f"At step {step}, the largest probability ratio is {ratio:.3g}, where 1 is on-policy."


def _detect_kl_term(
    evidence: Evidence, update: dict[str, Any], onset: int, step: int
) -> str | None:
    limits = evidence.get_limits(BlowupLimits)
    if evidence.get_setting("kl.placement") not in ("loss", None):
        return None
    kl, coef = evidence.get_per_token("kl_k3"), evidence.get_finite("kl_coef")
    kl = kl if len(kl) else evidence.get_finite("kl_token")
    if update.get("kl_loss") is not None:
        kl = pd.concat([kl.drop(step, errors="ignore"), pd.Series({step: update["kl_loss"]})])
    if evidence.get_number("kl.coef") == 0 or (len(coef) and not coef.get(step)):
        return None
    jump = _detect_jump(kl.sort_index(), onset, step, limits.jump)
    if jump and jump[0] * (coef.get(step) or 1) > limits.kl_weight:
        return f"At step {step}, the KL loss is {jump[0]:.3g}, against a baseline of {jump[1]:.3g}."
    if evidence.get_setting("kl.placement") == "loss" and _detect_coef_runaway(evidence, step):
        return f"At step {step}, the KL loss has a weight of {coef.get(step, math.nan):.3g}."
    return None


def _detect_value_loss(evidence: Evidence, model: str, onset: int, step: int) -> str | None:
    separate = len(evidence.get_signal("critic_grad_norm")) > 0
    jump = _detect_jump(
        evidence.get_signal("value_loss"), onset, step, evidence.get_limits(BlowupLimits).jump
    )
    if not jump or separate != (model == "critic"):
        return None
    return f"At step {step}, the value loss is {jump[0]:.3g}, against a baseline of {jump[1]:.3g}."


def _detect_coef_runaway(evidence: Evidence, step: int) -> str | None:
    coef = evidence.get_finite("kl_coef").loc[:step]
    if not (
        len(coef) and coef.iloc[-1] > evidence.get_limits(BlowupLimits).jump * coef.iloc[0] > 0
    ):
        return None
    return (
        f"The adaptive KL controller raised its coefficient from {coef.iloc[0]:.3g} to "
        f"{coef.iloc[-1]:.3g} by step {step}, which increases the KL penalty and any "
        "value targets."
    )


def _select_suspects(evidence: Evidence, model: str, step: int) -> list[Suspect]:
    """Return the top rollouts of `step`'s largest update, by a proxy for its dominant loss term."""
    update = next(iter(evidence.read_rows(_UPDATES, [step, model])), {})
    terms = evidence.read_rows(_TERMS, [step, model, update.get("update_index", -1)])
    largest = terms[0]["name"] if terms else None
    where = [step, update.get("rollout_ids")]
    by_value = model == "critic" or largest == "value_loss"
    if by_value and (rows := evidence.read_rows(_VALUE_ERRORS, where)):
        label = "sum of (value - value target):"
    else:
        by_kl = largest == "kl_loss" if terms else _detect_kl_term(evidence, update, step, step)
        measure, label = ("kl_k3", "KL (k3):") if by_kl else ("advantage", "mean advantage:")
        rows = evidence.read_rows(_ROLLOUTS.format(measure=measure), where)
    reason = label + " {:.3g}"
    return [Suspect(step, row["rollout_id"], reason.format(row["value"])) for row in rows]


def suggest_fixes(
    evidence: Evidence, model: str, cause: str | None, onset: int, step: int
) -> list[Remedy]:
    optimizer = "optimizer" if model == "policy" else "critic.optimizer"
    fixes = _suggest_for_cause(evidence, cause, onset)
    if _detect_coef_runaway(evidence, step) and evidence.get_setting("kl.target"):
        fixes.insert(0, Remedy({"kl.target": None}, "Turn off the adaptive KL controller."))
    clipping_fix = _suggest_clipping(evidence, f"{optimizer}.max_grad_norm", model, onset)
    if cause == "step-too-large":
        return fixes + updates.suggest_lower_lr(evidence, optimizer, 10) + clipping_fix
    return fixes + clipping_fix + updates.suggest_lower_lr(evidence, optimizer, 3)


def _suggest_clipping(evidence: Evidence, key: str, model: str, onset: int) -> list[Remedy]:
    clip = suggested_clip(evidence, onset, model)
    # Other trainers clip at 1 unless they are told otherwise.
    default_clip = 1.0 if evidence.is_external else evidence.get_limits(BlowupLimits).absolute
    if not clip or clip >= (evidence.get_number(key) or default_clip):
        return []
    return [Remedy({key: clip}, "Clip the gradient norm at twice its healthy median.")]


def _suggest_for_cause(evidence: Evidence, cause: str | None, onset: int) -> list[Remedy]:
    setting = evidence.get_setting
    has_shared_backbone = setting("critic.kind") == "head" and not setting("critic.detach")
    if cause == "reward-outlier" and (size := _get_baseline_score(evidence, onset)):
        return [Remedy({"reward.clip": float(f"{2 * size:.2g}")}, "Clip the rewards.")]
    if cause == "value-loss" and has_shared_backbone:
        return [
            Remedy(
                {"critic.detach": True},
                "Detach the value head, so that the value loss does not update the policy.",
            )
        ]
    if cause == "kl-term" and setting("kl.clamp") is None:
        return [Remedy({"kl.clamp": 10.0}, "Clamp each token's k3.")]
    if cause == "importance-ratio":
        return _suggest_ratio_bounds(evidence)
    if cause == "small-batch":
        return updates.suggest_larger_batch(evidence)
    if cause == "loss-scale-change" and (restart := evidence.get_restart_before(onset)):
        # Settings have a dot in their key, and library versions do not.
        undo = {key: old for key, (old, _) in restart.changes.items() if "." in key}
        return [Remedy(undo, "Revert the settings that the restart changed.")] if undo else []
    return []


def _suggest_ratio_bounds(evidence: Evidence) -> list[Remedy]:
    fixes = updates.suggest_ratio_bounds(evidence)
    if (evidence.get_number("batch.epochs") or 1) > 1:
        fixes.append(
            Remedy({"batch.epochs": 1}, "Use one epoch per batch, so that updates stay on-policy.")
        )
    return fixes


def _rule_out_causes(evidence: Evidence, finding: Finding) -> dict[str, object]:
    """Exclude each cause whose metric is logged, since the rule would have detected it."""
    return updates.rule_out_causes(evidence, finding) | {
        "reward-outlier": len(evidence.get_finite("reward_max", "reward_std", "advantage_max")),
        "value-loss": len(evidence.get_finite("policy_loss", "loss")),
        "kl-term": evidence.get_number("kl.coef") == 0
        or evidence.get_setting("kl.placement") == "reward",
        "importance-ratio": len(evidence.get_finite("ratio_max")) or _is_on_policy(evidence),
        "loss-scale-change": finding.last_step < evidence.logged_steps[-1],
    }


def _is_on_policy(evidence: Evidence) -> bool:
    clip_fraction = evidence.get_finite("clip_fraction")
    return len(clip_fraction) > 0 and not clip_fraction.any()


RULE = Rule(
    NAME,
    "Gradient blowup",
    EXPLANATION,
    check_run,
    kind="instability",
    harm=0.75,
    ruled_out=_rule_out_causes,
    causes=CAUSES,
    limits=BlowupLimits,
    leads_to=ANY_HARM,
    explains=lambda finding: ["damage"] if finding.cause == "step-too-large" else [],
    to_log=_TO_LOG,
    directions={None: [updates.LOWER_LR]},
    build_criterion=failure_criteria.build_spike_criterion,
)
