"""The evidence for each arm of an experiment, whose runs are paired with the control's by seed."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rollscope import InputError
from store import Run
from workbench.experiments import decision, outcomes, statistics, verdicts
from workbench.experiments import design as designs
from workbench.experiments.design import ExperimentDesign
from workbench.experiments.outcomes import RunOutcome
from workbench.experiments.statistics import ALPHA
from workbench.experiments.verdicts import ArmSummary, ArmVerdict, ExperimentVerdict
from workbench.jobs import job_set
from workbench.render.formats import format_number
from workbench.server.workspace import is_sample

_MIN_CHANGED_FRACTION = 0.2
"""An arm learns only if it changes more validation responses than this fraction of the
control's.
"""
_NONDETERMINISTIC_TOLERANCE = 1e-4
"""Relative difference of gradient norms that nondeterministic kernels alone produce."""
_MAY_NOT_LEARN = (
    "its reward does not rise significantly, so its lower learning rate may only prevent "
    "learning. Run it for more steps."
)


@dataclass(frozen=True)
class SeedPairs:
    """The outcomes of the control and of one arm, for the seeds on which both ran."""

    control: list[RunOutcome]
    arm: list[RunOutcome]
    overrides: dict[str, Any]
    has_shared_grader: bool = False

    def take_first(self, seeds: int) -> "SeedPairs":
        return SeedPairs(
            self.control[:seeds], self.arm[:seeds], self.overrides, self.has_shared_grader
        )

    @property
    def fixes(self) -> list[float]:
        """By seed: 1 if only the control failed, -1 if only the arm did, and otherwise 0."""
        return [c.failed - a.failed for c, a in zip(self.control, self.arm, strict=True)]

    @property
    def wins(self) -> int:
        return self.fixes.count(1)

    @property
    def losses(self) -> int:
        return self.fixes.count(-1)

    @property
    def comparable(self) -> bool:
        same_validation = not _count_differing(self, "validation_id")
        return same_validation and decision.is_reward_unchanged(
            self.overrides, self.has_shared_grader
        )

    @property
    def deterministic(self) -> bool:
        return all(outcome.deterministic for outcome in (*self.control, *self.arm))

    @property
    def changed_update_count(self) -> int:
        """The seeds on which the arm's updates differ from the control's by more than rounding."""
        return sum(
            control.trace != arm.trace
            and (self.deterministic or not _have_close_norms(control, arm))
            for control, arm in zip(self.control, self.arm, strict=True)
        )

    @property
    def reward_deficits(self) -> list[float]:
        """By seed: the control's validation reward minus the arm's."""
        outcome_pairs = zip(self.control, self.arm, strict=True) if self.comparable else ()
        return _compute_differences((c.reward_after, a.reward_after) for c, a in outcome_pairs)


def conclude_experiment(path: Path) -> ExperimentVerdict:
    """Compute the verdict of the experiment in `path`, and save it there and in the parent run."""
    design = ExperimentDesign.load_json(path / designs.FILE)
    results = [
        [
            outcomes.read_outcome(path / design.get_job_name(arm, seed), design)
            for seed in design.seeds
        ]
        for arm in range(len(design.arms) + 1)
    ]
    errors = [outcome.error for arm in results for outcome in arm if outcome.error]
    verdict = ExperimentVerdict(
        **design.model_dump(
            include={"created", "parent_run_id", "rule", "start_step", "last_step"}
        ),
        measure=design.measure.format_condition(),
        control=_summarize_arm([outcome for outcome in results[0] if not outcome.error]),
        arms=judge_arms(
            results[0],
            results[1:],
            design.arms,
            design.added_seeds,
            design.by_reward,
            design.has_shared_grader,
            design.reward_problem,
        ),
        notes=design.notes
        + [f"Runs that did not finish: {len(errors)}. The first error: {e}" for e in errors[:1]],
    )
    verdict.save_json(path / verdicts.FILE)
    parent = Path(job_set.read_job_set(path).jobs[0].arguments[1])
    with contextlib.suppress(OSError, InputError):  # The parent may be read-only or deleted.
        if not is_sample(parent) and Run(parent).info().run_id == design.parent_run_id:
            (parent / verdicts.DIRECTORY).mkdir(exist_ok=True)
            stamp = re.sub(r"\D", "", design.created)
            verdict.save_json(parent / verdicts.DIRECTORY / f"{stamp}-{path.name}.json")
    return verdict


def judge_arms(
    control: list[RunOutcome],
    arms: list[list[RunOutcome]],
    overrides: list[dict[str, Any]],
    added_seeds: int = 0,
    by_reward: bool = False,
    has_shared_grader: bool = False,
    reward_problem: str | None = None,
) -> list[ArmVerdict]:
    """Return each arm's verdict.

    `by_reward`, `has_shared_grader` and `reward_problem` come from the `Design`.
    """
    pairs_by_arm, initial_pairs = [], []
    for arm_outcomes, changes in zip(arms, overrides, strict=True):
        completed = [
            i
            for i, (c, a) in enumerate(zip(control, arm_outcomes, strict=True))
            if not (c.error or a.error)
        ]
        pairs_by_arm.append(
            SeedPairs(
                [control[i] for i in completed],
                [arm_outcomes[i] for i in completed],
                changes,
                has_shared_grader,
            )
        )
        initial_pairs.append(
            pairs_by_arm[-1].take_first(sum(i < len(control) - added_seeds for i in completed))
        )

    def compute_p_values(differences: Callable[[SeedPairs], list[float]], sign: int) -> list[float]:
        pooled_differences = [
            [sign * value for value in differences(pairs)] for pairs in pairs_by_arm
        ]
        return statistics.compute_sequential_p_values(
            pooled_differences, [len(differences(p)) for p in initial_pairs]
        )

    better = (
        compute_p_values(lambda p: p.reward_deficits, -1)
        if by_reward
        else compute_p_values(lambda p: p.fixes, 1)
    )
    worse = compute_p_values(lambda p: p.fixes, -1)
    poorer = compute_p_values(lambda p: p.reward_deficits, 1)
    arm_verdicts = []
    for pairs, *p_values in zip(pairs_by_arm, better, worse, poorer, strict=True):
        significant = (p_value <= ALPHA for p_value in p_values)
        evidence = _collect_evidence(pairs, by_reward, reward_problem, *significant)
        verdict_kind, reason = decision.decide_verdict(evidence)
        needs_seeds = verdict_kind == "inconclusive" and not reward_problem
        more_seeds = (
            _estimate_more_seeds(pairs, len(pairs_by_arm), by_reward) if needs_seeds else None
        )
        arm_verdicts.append(
            ArmVerdict(
                **dict(_summarize_arm(pairs.arm)),
                overrides=pairs.overrides,
                verdict=verdict_kind,
                reason=f"{reason} About {more_seeds} more seeds should decide."
                if more_seeds
                else reason,
                p_value=1.0 if reward_problem else p_values[0],
                more_seeds=more_seeds,
                checks=_describe_checks(pairs) if pairs.arm else [],
            )
        )
    return arm_verdicts


def _have_close_norms(first: RunOutcome, second: RunOutcome) -> bool:
    norms = first.grad_norms, second.grad_norms
    is_aligned = len(norms[0]) == len(norms[1]) > 0
    return is_aligned and np.allclose(*norms, rtol=_NONDETERMINISTIC_TOLERANCE, equal_nan=True)


def _collect_evidence(
    pairs: SeedPairs,
    by_reward: bool,
    reward_problem: str | None,
    is_better: bool,
    fails_more: bool,
    is_reward_lower: bool,
) -> decision.ArmEvidence:
    failures, control_failures = _count_failures(pairs)
    start_problem, summary = _find_start_problem(pairs), None
    if by_reward:
        gaps = pairs.reward_deficits
        higher, lower = sum(gap < 0 for gap in gaps), sum(gap > 0 for gap in gaps)
        is_better = is_better and higher > lower
        is_reward_lower = is_reward_lower and lower > higher
        summary = (
            f"Its validation reward is above the control's on {higher} of {len(gaps)} seeds, "
            f"and below on {lower}."
        )
    return decision.ArmEvidence(
        failures=failures,
        runs=len(pairs.arm),
        control_failures=control_failures,
        control_runs=len(pairs.control),
        reward_name="validation reward",
        is_identical=not (start_problem or pairs.changed_update_count),
        obstacle=start_problem or reward_problem,
        reward_summary=summary,
        is_better=is_better,
        fails_more=fails_more,
        is_reward_lower=is_reward_lower,
        is_reward_comparable=pairs.comparable,
        signal_missing=all(outcome.signal_missing for outcome in pairs.arm),
        is_learning=_is_learning(pairs.arm),
        has_stopped_learning=_did_not_learn(pairs),
        learning_doubt=_MAY_NOT_LEARN if _may_not_learn(pairs) else None,
    )


def _find_start_problem(pairs: SeedPairs) -> str | None:
    if not pairs.arm:
        return "There is no seed on which both it and the control ran."
    if _count_differing(pairs, "start", "weights") or _count_differing(
        pairs, "start", "groups_drawn"
    ):
        return "It did not start from the control's weights and data position."
    return None


def _count_failures(pairs: SeedPairs) -> tuple[int, int]:
    """Return the failure counts of the arm and of the control."""
    return sum(run.failed for run in pairs.arm), sum(run.failed for run in pairs.control)


def _did_not_learn(pairs: SeedPairs) -> bool:
    """Return whether the arm's validation responses barely changed, with no reward gain."""
    arm_changes, control_changes = (
        [o.changed for o in side if o.changed is not None] for side in (pairs.arm, pairs.control)
    )
    if not arm_changes or _is_learning(pairs.arm):
        return False
    return float(np.mean(arm_changes)) <= _MIN_CHANGED_FRACTION * float(
        np.mean(control_changes or [0.0])
    )


def _may_not_learn(pairs: SeedPairs) -> bool:
    """Return whether a recorded arm has a much lower learning rate and no evidence of learning."""
    if not all(o.recorded and o.changed is None for o in pairs.arm) or _is_learning(pairs.arm):
        return False
    arm_value, control_value = (
        sum(o.rate_sum for o in side) for side in (pairs.arm, pairs.control)
    )
    return arm_value <= _MIN_CHANGED_FRACTION * control_value


def _estimate_more_seeds(pairs: SeedPairs, arms: int, by_reward: bool) -> int | None:
    """Estimate how many more seeds would confirm the fix or rule it out."""
    runs, (failures, control_failures) = len(pairs.arm), _count_failures(pairs)
    if not by_reward and 2 * failures <= control_failures and _may_not_learn(pairs):
        return None
    if by_reward:
        signs = [np.sign(gap) for gap in pairs.reward_deficits]
        rates = sorted((signs.count(sign) / max(1, runs) for sign in (1, -1)), reverse=True)
        return statistics.estimate_seeds_to_add(rates[0], rates[1], arms, runs)
    if 2 * failures > control_failures > 0:
        required_seeds = statistics.estimate_seeds_to_exceed(
            failures / runs, control_failures / runs / 2, runs
        )
        return required_seeds and required_seeds - runs
    rates = ((sum(outcome.failed for outcome in pairs.control) + 1) / (runs + 2), 0.0)
    if pairs.wins > pairs.losses:
        rates = (pairs.wins / runs, pairs.losses / runs)
    return statistics.estimate_seeds_to_add(*rates, arms, runs) if runs else None


def _describe_checks(pairs: SeedPairs) -> list[str]:
    def describe_match(name: str, *path: str) -> str:
        count = _count_differing(pairs, *path)
        text = (
            f"differs from the control's in {count} of {len(pairs.arm)} seeds"
            if count
            else "same as the control's"
        )
        return f"{name}: {text}."

    def describe_values(name: str, field: str) -> str:
        arm_value, control_value = (getattr(side[0], field) for side in (pairs.arm, pairs.control))
        return f"{name}: {format_number(arm_value)} (control: {format_number(control_value)})."

    count = pairs.changed_update_count
    updates = f"Updates: differ from the control's in {count} of {len(pairs.arm)} seeds."
    if not count:
        updates = "Updates: same as the control's."
    elif not pairs.deterministic:
        updates += (
            " Training was not deterministic, so this does not show that the change had an effect."
        )
    if pairs.arm[0].recorded:
        return [
            describe_match("Initial checkpoint", "start", "weights"),
            describe_values("Effective learning rate, measured from the weights", "lr"),
            updates,
        ]
    return [
        describe_match("Initial weight checksum", "start", "weights"),
        describe_match("Initial optimizer state", "start", "optimizer"),
        describe_match("Data position", "start", "groups_drawn"),
        describe_values("Learning rate that the optimizer used", "lr"),
        describe_values(
            "Training-inference mismatch in the first step, in nats per token", "sampler_gap"
        ),
        updates,
    ]


def _count_differing(pairs: SeedPairs, field: str, key: str | None = None) -> int:
    def get_value(outcome: RunOutcome) -> Any:
        return getattr(outcome, field).get(key) if key else getattr(outcome, field)

    return sum(get_value(c) != get_value(a) for c, a in zip(pairs.control, pairs.arm, strict=True))


def _summarize_arm(results: list[RunOutcome]) -> ArmSummary:
    return ArmSummary(
        runs=len(results),
        failures=sum(outcome.failed for outcome in results),
        held_out_reward=statistics.compute_mean_interval(
            _compute_differences((o.reward_after, 0.0) for o in results)
        ),
        held_out_gain=statistics.compute_mean_interval(_compute_gains(results)),
    )


def _compute_gains(results: list[RunOutcome]) -> list[float]:
    return _compute_differences((o.reward_after, o.reward_before) for o in results)


def _is_learning(results: list[RunOutcome]) -> bool:
    return statistics.compute_positive_p_value(_compute_gains(results)) <= ALPHA


def _compute_differences(pairs: Iterable[tuple[float | None, float | None]]) -> list[float]:
    differences = (a - b for a, b in pairs if a is not None and b is not None)
    return [difference for difference in differences if math.isfinite(difference)]
