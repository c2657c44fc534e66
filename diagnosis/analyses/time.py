"""An additive breakdown of step time, shared by rules and pages."""

import pandas as pd

from diagnosis.evidence import Evidence
from diagnosis.series import select_steps
from store.read.history import build_aggregate_query

PARTS = {
    "generation": "Sampling the rollouts that were kept.",
    "retrieval": "Their searches, tool calls and environment steps.",
    "reward": "Their rewards.",
    "discarded": "Generation, tools and rewards of the rollouts that were dropped.",
    "queueing": "Waiting for rollouts that are generated in the background or by other processes.",
    "training": "Log-probabilities, advantages and optimizer steps.",
    "sync": "Syncing the new weights to the inference engine.",
    "other": "Recording, and any time outside the phases.",
    "evaluation": "Validation rollouts.",
    "checkpoint": "Saving checkpoints.",
}
_PART_OF_PHASE = {
    **dict.fromkeys(("reference", "old_policy", "advantages", "update"), "training"),
    **{"generate": "generation", "tools": "retrieval", "reward": "reward", "gather": "queueing"},
    **{"wait": "queueing", "sync": "sync", "evaluate": "evaluation", "checkpoint": "checkpoint"},
}
_PHASES = """
    SELECT phase AS name, step, sum(seconds) AS value FROM {rows}
    WHERE isfinite(seconds) GROUP BY ALL"""
_COSTS = {
    "generate": "coalesce(generation_seconds, response_tokens)",
    "tools": "tool_seconds",
    "reward": "coalesce(reward_seconds, 1)",
}
"""The weight by which each phase's time is apportioned among rollouts."""
_SHARES = build_aggregate_query(
    ", ".join(
        f"sum({cost})::DOUBLE AS {phase}, sum(if(kept, 0, {cost}))::DOUBLE AS dropped_{phase}"
        for phase, cost in _COSTS.items()
    )
)


def read_phase_times(evidence: Evidence) -> pd.DataFrame:
    """Return the recorded seconds by step and phase."""
    series_by_phase = evidence.read_series("timings", _PHASES)
    return pd.DataFrame(
        series_by_phase, None if series_by_phase else pd.Index([], int, name="step")
    ).fillna(0.0)


def compute_wall_time_breakdown(evidence: Evidence) -> pd.DataFrame:
    """Return seconds by step, with the columns of `PARTS`.

    Without `timings`, all of `rollout_seconds` is generation, and the rest of the step is training.
    """
    phase_times = read_phase_times(evidence).loc[1:]
    total = evidence.get_finite("step_seconds", "rollout_seconds")
    total = total.loc[~total.index.isin(phase_times.index)]
    if len(total):
        rollout_seconds = evidence.get_finite("rollout_seconds").reindex(total.index).fillna(0.0)
        logged_times = pd.DataFrame(
            {"generate": rollout_seconds, "update": total - rollout_seconds}
        )
        phase_times = pd.concat([phase_times, logged_times]).sort_index().fillna(0.0)
    kept_fraction = evidence.get_finite("kept_fraction")
    kept_fraction = (
        kept_fraction if len(kept_fraction) else 1 / evidence.get_finite("refill_rounds").clip(1)
    )
    return apportion_time(
        phase_times, pd.DataFrame(evidence.read_series("rollouts", _SHARES)), 1 - kept_fraction
    )


def time_parts(evidence: Evidence) -> pd.DataFrame:
    """Return `compute_wall_time_breakdown` without evaluation and checkpoints.

    A row sums to `step_seconds`.
    """
    return compute_wall_time_breakdown(evidence).drop(columns=["evaluation", "checkpoint"])


def apportion_time(
    timed: pd.DataFrame, costs: pd.DataFrame, logged_waste: pd.Series
) -> pd.DataFrame:
    """Apportion the phase times `timed` by the rollouts' `costs`.

    In a step without costs, `logged_waste` is the discarded fraction.
    """
    names = [prefix + phase for phase in _COSTS for prefix in ("", "dropped_")]
    costs = costs.reindex(index=timed.index, columns=names).fillna(0.0)
    parts, waste = pd.DataFrame(0.0, timed.index, list(PARTS)), logged_waste.reindex(timed.index)

    def add_time(seconds: pd.Series, phase: str, part: str) -> None:
        dropped_seconds = seconds * (costs[f"dropped_{phase}"] / costs[phase]).fillna(waste).fillna(
            0.0
        )
        parts["discarded"] += dropped_seconds
        parts[part] += seconds - dropped_seconds

    for phase in map(str, timed.columns):
        part = _PART_OF_PHASE.get(phase, "other")
        if phase in _COSTS:
            add_time(timed[phase], phase, part)
        # Background work overlaps training, so only its proportions apply.
        elif phase == "wait":
            tool_fraction = (costs["tools"] / (costs["generate"] + costs["tools"])).fillna(0.0)
            add_time(timed[phase] * tool_fraction, "tools", "retrieval")
            add_time(timed[phase] * (1 - tool_fraction), "generate", part)
        else:
            parts[part] += timed[phase]
    return parts


def slowdown_parts(evidence: Evidence, onset: int, last: int) -> dict[str, float]:
    """Decompose the increase in mean step time from before `onset` to the steps `onset` to `last`.

    The keys are `discarded`, `longer_outputs`, `retrieval`, `queueing`, and `other`, which is the
    same work taking longer. The values sum to the increase, in seconds. It is empty if either range
    has no step.
    """
    parts, length = time_parts(evidence), evidence.get_finite("response_length")
    before, slowdown_times = parts.loc[: onset - 1], parts.loc[onset:last]
    if before.empty or slowdown_times.empty:
        return {}
    rise = slowdown_times.mean() - before.mean()
    growth = select_steps(length, onset, last).mean() / (length.loc[: onset - 1].mean() or 1) - 1
    work = ["generation", "reward", "training"]
    expected = before[work].mean().sum() * growth if growth > 0 else 0.0
    increases = {
        "discarded": float(rise["discarded"]),
        "longer_outputs": float(min(expected, max(0.0, rise[work].sum()))),
        "retrieval": float(rise["retrieval"]),
        "queueing": float(rise["queueing"]),
    }
    return increases | {"other": float(rise.sum()) - sum(increases.values())}
