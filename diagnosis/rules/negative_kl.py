"""KL to the reference stays below zero."""

import pandas as pd

from diagnosis import failure_criteria, limits
from diagnosis.analyses import logprob_mismatch
from diagnosis.analyses.kl import kl_parts
from diagnosis.evidence import Evidence
from diagnosis.findings import Finding, NotAssessable, Remedy, Suspect, format_summary
from diagnosis.rule import ANY_HARM, Rule
from diagnosis.series import find_interval_start, find_intervals, find_peak_step, select_steps
from store.read.recomputed_signals import RECOMPUTED_EVENT

NAME = "negative-kl"
EXPLANATION = """\
**Detects.** `kl` is below zero by more than `depth`, and by more than its noise, for `steps` \
consecutive steps. The onset is the step at which it crossed zero. A log with only k3 is not \
assessable. If a trainer records no sampler log-probabilities, training on padding is a warning \
even before the KL falls.

**Why it matters.** With sampling distribution q, policy p and reference r, the expectation of k1 \
is KL(q‖r) - KL(q‖p). It stays negative only if tokens were not sampled from the policy. A k1 \
penalty then becomes a bonus, which the policy learns to exploit.

**Evidence.** The training-inference mismatch, logp_sampler - logp_old, identifies the cause if \
it is large enough to explain the KL. Padding and temperatures are recorded with each token. \
Top-k, top-p, an n-gram ban and a minimum length only raise a token's probability, the last only \
at early positions. Stale weights change it in both directions, and not before the first update. \
Without token data, no cause is given.

**False alarms.** In small batches, single steps fall below zero by chance; those do not count.

**Fixes.** Make the inference engine sample from the policy. If the mismatch is small, use \
k3, which cannot be negative.
"""

_WORST_TOKENS = """
    SELECT rollout_id, arg_min(position, kl) AS position, arg_min(role, kl) AS role, min(kl) AS kl
    FROM tokens WHERE trained AND step = ? AND kl < 0
    GROUP BY rollout_id ORDER BY kl, rollout_id LIMIT 5"""
_SCORED_PADDING = """
    SELECT step, count(*) FILTER (role = 'padding' AND logp_sampler IS NULL) AS padding,
           count(*) AS tokens
    FROM tokens WHERE trained AND step BETWEEN ? AND ? GROUP BY step ORDER BY step"""
_WORST_PADDING = _WORST_TOKENS.replace("kl < 0", "role = 'padding' AND kl IS NOT NULL")
_PADDING = "padding-after-eos"
_WARNED = "These values are from the trainer's warnings, which omit the other steps."


class NegativeKlLimits(limits.Limits, section=NAME):
    depth: float = limits.define_amount(1, "Nats per response below zero that count.")
    token_depth: float = limits.define_amount(
        0.05, "The same per token, where only `kl_token` is logged."
    )
    critical: float = limits.define_factor(5, "Multiple of that depth from which it is critical.")
    steps: int = limits.define_count(3, "Consecutive steps.")
    standard_errors: float = limits.define_amount(
        2, "Standard errors of the batch mean by which it must be below zero."
    )
    prelude: float = limits.define_fraction(
        0.01, "Fraction of the deepest excursion below which an earlier one does not set the onset."
    )
    explained: float = limits.define_fraction(
        0.5, "Fraction of the negative KL that the mismatch must reach to name a cause."
    )


def check_run(evidence: Evidence) -> Finding | NotAssessable | None:
    result = _check_below_zero(evidence)
    return result if isinstance(result, Finding) else _check_scored_padding(evidence) or result


def _check_below_zero(evidence: Evidence) -> Finding | NotAssessable | None:
    limits = evidence.get_limits(NegativeKlLimits)
    kl = evidence.get_finite("kl", "kl_token", "kl_warned")
    if kl.empty:
        return NotAssessable(NAME, ["kl"])
    is_sequence_sum, is_from_warning = kl.name != "kl_token", kl.name == "kl_warned"
    depth = limits.depth if is_sequence_sum else limits.token_depth
    noise = limits.standard_errors * evidence.get_finite("kl_stderr").reindex(kl.index).fillna(0)
    below = (kl < -depth) & (kl < -noise * is_sequence_sum)
    # Warnings quote the bad steps alone, so one of them is enough if it is deep.
    required_steps = 1 if is_from_warning and kl.min() < -limits.critical * depth else limits.steps
    if not (excursions := find_intervals(below, required_steps)):
        if is_from_warning or (
            not is_sequence_sum and evidence.get_setting("kl.estimator") in ("k2", "k3")
        ):
            return NotAssessable(
                NAME, ["kl" if is_from_warning else "kl from the signed estimator k1"]
            )
        enough = len(kl) >= limits.steps or not below.any()
        return None if enough else NotAssessable(NAME, [f"{limits.steps} steps of kl"])
    last = excursions[-1][1]
    lowest_step = find_peak_step(-select_steps(kl, excursions[0][0], last))
    lowest = kl.loc[lowest_step]
    deep = (a for a, b in excursions if select_steps(kl, a, b).min() < limits.prelude * lowest)
    onset = find_interval_start(kl < 0, next(deep, lowest_step))

    mismatch_statistics = logprob_mismatch.measure_mismatch(evidence, onset, lowest_step)
    # By the identity, a gap explains a negative KL only if it is about as large.
    cause = (
        logprob_mismatch.attribute_mismatch(evidence, mismatch_statistics)
        if mismatch_statistics["gap"] > -(mismatch_statistics["kl"] or 0) * limits.explained
        else None
    )
    if not mismatch_statistics["tokens"] and _is_due_to_padding(
        evidence, lowest_step, limits.explained
    ):
        cause = _PADDING
    unit = "nats per response" if is_sequence_sum else "nats per token"
    return Finding(
        NAME,
        "critical" if lowest < -limits.critical * depth else "warning",
        onset,
        last,
        format_summary(
            f"The KL to the reference (k1) went negative at step {onset} and reached "
            f"{lowest:.3g} {unit}",
            logprob_mismatch.CAUSES.get(cause or ""),
        ),
        cause,
        [
            f"The KL was lowest at step {lowest_step}: {lowest:.3g} {unit}.",
            *_describe_tokens(evidence, lowest_step),
            *_describe_penalty(evidence, kl, onset, lowest_step),
            _WARNED if is_from_warning else _describe_recovery(kl, last),
        ],
        logprob_mismatch.suggest_mismatch_fixes(evidence, cause)
        + _suggest_estimator(evidence, cause),
        signals=[str(kl.name), "sampler_gap", "reward", "kl_coef"],
        suspects=_select_suspects(evidence, lowest_step),
    )


def _is_due_to_padding(evidence: Evidence, step: int, fraction: float) -> bool:
    """Return whether padding tokens account for `fraction` of the negative KL at `step`."""
    roles = kl_parts(evidence, "role", step, step).set_index("part")["kl"]
    return bool(roles.get("padding", 0) < fraction * roles.sum() < 0)


def _check_scored_padding(evidence: Evidence) -> Finding | None:
    """With the sampler's log-probabilities, `sampler-mismatch` names it instead."""
    steps = evidence.get_finite("kl").index
    size = evidence.get_limits(logprob_mismatch.MismatchLimits).steps
    # A policy may learn to stop, or not to, so both ends are read before the whole run is.
    ends = [[int(end[0]), int(end[-1])] for end in (steps[:size], steps[-size:]) if len(end)]
    if not any(row["padding"] for end in ends for row in evidence.read_rows(_SCORED_PADDING, end)):
        return None
    counts = evidence.read_frame(_SCORED_PADDING, [ends[0][0], ends[1][1]]).set_index("step")
    padded_steps = counts.index[counts["padding"] > 0]
    peak_step = find_peak_step(counts["padding"] / counts["tokens"])
    kl = evidence.get_finite("kl")
    padding_fraction = counts["padding"].sum() / counts["tokens"].sum()
    return Finding(
        NAME,
        "warning",
        int(padded_steps[0]),
        int(padded_steps[-1]),
        format_summary(
            f"{100 * padding_fraction:.2g}% of the trained tokens were never sampled, which can "
            "make the KL negative",
            logprob_mismatch.CAUSES[_PADDING],
        ),
        _PADDING,
        [
            f"Padding was trained on in {len(padded_steps)} of {len(counts)} steps.",
            f"The padding fraction was highest at step {peak_step}, where the KL was "
            f"{evidence.get_signal('kl').get(peak_step, float('nan')):.3g} nats per response.",
            *_describe_tokens(evidence, peak_step),
            f"The KL has not stayed negative so far. Its minimum was {kl.min():.3g} "
            "nats per response.",
        ],
        logprob_mismatch.suggest_mismatch_fixes(evidence, _PADDING),
        signals=["kl", "response_length", "reward"],
        suspects=_select_suspects(evidence, peak_step, _WORST_PADDING),
    )


def _describe_tokens(evidence: Evidence, step: int) -> list[str]:
    roles = kl_parts(evidence, "role", step, step).set_index("part")
    if roles.empty or evidence.get_events(RECOMPUTED_EVENT):
        return [
            "The run has no token log-probabilities for that step, which are needed to identify "
            "the cause."
        ]
    evidence_lines, total = [], roles.sum()
    if "padding" in roles.index:
        padding = roles.loc["padding"]
        evidence_lines.append(
            f"Of that, padding tokens ({padding['tokens'] / total['tokens']:.0%} of the loss "
            f"mask) contributed {padding['kl']:.3g}, and "
            f"all other tokens {total['kl'] - padding['kl']:.3g}."
        )
    if roles["sampler_gap"].isna().all():
        return evidence_lines or [
            "The inference engine's log-probabilities, which are needed to identify the cause, "
            "are missing."
        ]
    return [
        *evidence_lines,
        "At that step, the training-inference mismatch (logp_sampler - logp_old) was "
        f"{total['sampler_gap']:.3g} nats per response.",
    ]


def _describe_penalty(evidence: Evidence, kl: pd.Series, onset: int, step: int) -> list[str]:
    evidence_lines, coef = [], evidence.get_finite("kl_coef")
    others = [
        f"{name} was {value:.3g}"
        for name in ("k2", "k3")
        if (value := evidence.get_signal(f"kl_{name}").get(step)) is not None
    ]
    if others:
        evidence_lines.append(f"Of the non-negative KL estimators, {' and '.join(others)}.")
    if coef.get(step) and evidence.get_setting("kl.estimator") in ("k1", None) and kl.name == "kl":
        reward = evidence.get_finite("reward").get(step)
        evidence_lines.append(
            (
                "The negative KL turned the penalty into a bonus of "
                f"{-coef[step] * kl[step]:.3g} per response"
            )
            + ("." if reward is None else f", compared with a mean task reward of {reward:.3g}.")
        )
    if len(since := coef.loc[onset:]) and since.iloc[0] != since.iloc[-1]:
        evidence_lines.append(
            "The adaptive KL controller changed its coefficient from "
            f"{since.iloc[0]:.3g} to {since.iloc[-1]:.3g}, because a negative KL is "
            "below its target."
        )
    return evidence_lines


def _describe_recovery(kl: pd.Series, last: int) -> str:
    has_recovered = last < kl.index[-1] and kl.iloc[-3:].median() >= 0
    state = "It recovered" if has_recovered else "It has not recovered"
    return f"{state}: at step {kl.index[-1]} the KL is {kl.iloc[-1]:.3g}."


def _suggest_estimator(evidence: Evidence, cause: str | None) -> list[Remedy]:
    """On scored padding, k3 is a large penalty on tokens that the policy never chose."""
    if evidence.get_setting("kl.estimator") not in ("k1", None) or cause == _PADDING:
        return []
    advice = (
        "Use the k3 estimator, which cannot become a bonus. This does not remove the "
        "mismatch, and does harm if the mismatch is large, so fix that first."
    )
    return [Remedy({"kl.estimator": "k3", "kl.clamp": 10.0}, advice)]


def _select_suspects(evidence: Evidence, step: int, query: str = _WORST_TOKENS) -> list[Suspect]:
    if evidence.get_events(RECOMPUTED_EVENT):
        return []
    return [
        Suspect(
            step, r["rollout_id"], f"{r['role']} token with KL (k1) {r['kl']:.3g}", r["position"]
        )
        for r in evidence.read_rows(query, [step])
    ]


def _build_criterion(
    finding: Finding, signals: failure_criteria.Signals
) -> failure_criteria.FailureCriterion:
    if "kl" not in signals:
        return failure_criteria.build_midpoint_criterion(finding, signals)
    floor = -NegativeKlLimits().depth
    return failure_criteria.FailureCriterion(
        signal="kl", direction="below", limit=floor, window=failure_criteria.WINDOW
    )


RULE = Rule(
    NAME,
    "Negative KL",
    EXPLANATION,
    check_run,
    kind="mismatch",
    harm=0.8,
    lasting=True,
    ruled_out=logprob_mismatch.rule_out_causes,
    causes=logprob_mismatch.CAUSES,
    limits=NegativeKlLimits,
    leads_to=ANY_HARM,
    explains=lambda finding: ["sampler-mismatch"] if finding.cause else [],
    to_log=logprob_mismatch.TO_LOG,
    directions={
        None: [
            ("sampling.min_new_tokens", "Remove the minimum length in {}."),
            ("sampling.top_k", "Sample from the full distribution: turn {} off."),
        ]
    },
    build_criterion=_build_criterion,
)
