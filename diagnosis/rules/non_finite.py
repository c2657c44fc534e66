"""A NaN or an infinity where a number should be."""

import numpy as np

from diagnosis import failure_criteria, limits
from diagnosis.analyses import updates
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, Suspect, format_summary
from diagnosis.rule import Rule
from diagnosis.rules import gradient_blowup

NAME = "non-finite"
EXPLANATION = """\
**Detects.** NaN or infinity in a reward, a loss, a KL, the entropy, or the gradient norm of the \
policy or the critic; or a trainer that warned of such a value, or ended on one. It is `critical` \
if it lasts to the last step, or occurs in three steps. A non-finite statistic with a finite \
gradient is `info`.

**Why it matters.** If such an update is applied, every weight becomes NaN. If it is skipped, its \
batch is lost.

**Evidence.** The most upstream non-finite quantity in the first affected step, and the number of \
skipped updates.

**False alarms.** Loss scaling in fp16 occasionally overflows by design, and skips the update.

**Fixes.** Fork from before the onset with the source bounded, or with a lower learning \
rate.
"""

CAUSES = {
    "reward": "the reward function returned it",
    "reward-outlier": "one reward was so large that the update overflowed",
    "forward-pass": "it is in the policy's outputs",
    "kl-term": "the KL estimate overflowed",
    "critic": "it began in the critic",
    "loss": "it began in the loss",
    "gradient": "the loss was finite, so it began in the backward pass",
}
_SOURCES = {
    "reward": ("reward",),
    "forward-pass": ("entropy",),
    "kl-term": ("kl", "kl_token", "kl_k3"),
    "critic": ("value_loss", "critic_grad_norm"),
    "loss": ("policy_loss", "loss"),
    "gradient": ("grad_norm",),
}
_STATISTICS = (*_SOURCES["forward-pass"], *_SOURCES["kl-term"])
_REWARDS = """
    SELECT 'first' AS name, step, min(rollout_id) AS value FROM {rows}
    WHERE NOT isfinite(reward) GROUP BY step"""
_CRASHES = """
    SELECT step FROM events WHERE kind = 'exception' AND step <= ?
    AND attempt = (SELECT max(attempt) FROM attempts)
    AND regexp_matches(message, 'not finite|non-finite|\\bnan\\b', 'i')"""
_SKIPPED = "SELECT count(*) AS updates FROM updates WHERE NOT applied AND step <= ?"


class NonFiniteLimits(limits.Limits, section=NAME):
    critical_steps: int = limits.define_count(
        3, "Steps with such a value from which it is critical."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    series = {name: evidence.get_signal(name) for names in _SOURCES.values() for name in names}
    bad = {name: set(values.index[~np.isfinite(values)]) for name, values in series.items()}
    firsts = evidence.read_series("rollouts", _REWARDS).get("first", {})
    rewards = [{"step": step, "rollout_id": int(rollout)} for step, rollout in firsts.items()]
    bad["reward"] |= {row["step"] for row in rewards}
    warning_steps = {
        warning_event.step for warning_event in evidence.get_events("warning", "non-finite")
    }
    bad["grad_norm"] |= {step for step in warning_steps if step not in series["grad_norm"]}
    crashes = {row["step"] for row in evidence.read_rows(_CRASHES, [evidence.horizon])}
    if not (affected_steps := sorted(map(int, crashes.union(*bad.values())))):
        warning_event = any(len(series[name]) for name in ("grad_norm", "loss", "policy_loss"))
        return None if warning_event else NotAssessable(NAME, ["grad_norm", "loss"])
    onset, end = affected_steps[0], max((s.index[-1] for s in series.values() if len(s)), default=0)
    names = [name for name, steps in bad.items() if onset in steps]
    cause = next(
        (c for c, signal_names in _SOURCES.items() if set(signal_names) & set(names)),
        "forward-pass",
    )
    if cause == "gradient" and not any(onset in series[name] for name in _SOURCES["loss"]):
        cause = None
    if (
        cause == "kl-term"
        and evidence.is_external
        and not any(np.isinf(series[n].get(onset, 0)) for n in names)
    ):
        cause = None  # An overflow gives infinity. NaN may as well come from the weights.
    evidence_lines = [f"NaN or infinite at step {onset}: {', '.join(names)}."] if names else []
    has_overflowed = cause in ("critic", "loss", "gradient", None)
    if has_overflowed and (
        outlier := gradient_blowup.detect_reward_outlier(evidence, onset, onset)
    ):
        cause = "reward-outlier"
        evidence_lines.append(outlier)
    evidence_lines.append(
        f"Steps affected: {len(affected_steps)}, the last being {affected_steps[-1]}."
    )
    evidence_lines += ["The run ended with an error about it."] if crashes else []
    if skipped_count := evidence.read_rows(_SKIPPED, [evidence.horizon])[0]["updates"]:
        evidence_lines.append(
            f"Skipped updates, which left the weights unchanged: {skipped_count}."
        )
    severity = (
        "critical"
        if affected_steps[-1] >= end
        or len(affected_steps) >= evidence.get_limits(NonFiniteLimits).critical_steps
        else "warning"
    )
    trained = evidence.get_finite("grad_norm").index
    harmless = not any(bad[name] for name in bad if name not in _STATISTICS)
    if harmless and not crashes and all(step in trained for step in affected_steps):
        severity = "info"
        evidence_lines.append("The gradient stayed finite, so only the statistic is affected.")
    return Finding(
        NAME,
        severity,
        onset,
        affected_steps[-1],
        format_summary(
            f"A NaN or infinite value appeared at step {onset}", CAUSES.get(cause or "")
        ),
        cause,
        evidence_lines,
        _suggest_fixes(evidence, cause, onset),
        signals=[*names, "grad_norm", "reward"],
        suspects=[
            Suspect(r["step"], r["rollout_id"], "its reward is not finite") for r in rewards[:3]
        ],
    )


def _suggest_fixes(evidence: Evidence, cause: str | None, onset: int) -> list[Remedy]:
    if cause == "reward-outlier":
        return gradient_blowup.suggest_fixes(evidence, "policy", cause, onset, onset)
    if cause == "reward":
        return [Remedy({}, "Run the reward function on an example response, and fix it.")]
    if cause in ("loss", "gradient") and (name := evidence.get_setting("loss.function")):
        check = f"Look in your loss, {name}, for a log, root or division that can fail."
        return [Remedy({}, check), Remedy({"loss.function": None}, "Try the built-in loss.")]
    fixes = []
    if cause == "kl-term" and evidence.get_setting("kl.clamp") is None:
        fixes.append(Remedy({"kl.clamp": 10.0}, "Clamp each token's k3."))
    separate = cause == "critic" and evidence.get_setting("critic.kind") == "separate"
    return fixes + updates.suggest_lower_lr(
        evidence, "critic.optimizer" if separate else "optimizer", 10
    )


RULE = Rule(
    NAME,
    "Non-finite values",
    EXPLANATION,
    check_run,
    kind="instability",
    harm=1,
    causes=CAUSES,
    limits=NonFiniteLimits,
    leads_to=("instability", "damage", "waste", "outcome"),
    directions={"reward": [], None: [updates.LOWER_LR]},
    build_criterion=lambda finding, signals: failure_criteria.NON_FINITE,
)
