"""A run's response behaviors, with the data that the Behavior page shows."""

from dataclasses import dataclass, replace

import pandas as pd

from diagnosis.evidence import Evidence
from diagnosis.findings import Suspect
from diagnosis.rules.reward_hacking import find_hack
from diagnosis.text import grader_audit, responses
from diagnosis.text.behaviors import Behavior, ResponseSample
from store import Run
from workbench.analysis.pattern_matching import find_matching_rollouts


@dataclass(frozen=True)
class BehaviorSummary:
    behavior: Behavior
    fractions: pd.Series
    onset: int
    component: str | None
    """The reward component that favors the behavior most."""
    examples: list[Suspect]
    is_hack: bool = False
    """Whether the `reward-hacking` rule reports it."""


def discover_behaviors(run: Run) -> tuple[int, list[BehaviorSummary]]:
    """Return the number of responses read, and the behaviors found in them."""
    with run.snapshot():
        evidence = Evidence(run)
        sample = ResponseSample(responses.sample_responses(evidence))
        if not sample.responses:
            return 0, []
        hack = find_hack(evidence, sample, grader_audit.audit_grading(sample.responses))
    others = [
        behavior
        for behavior in sample.discover_behaviors()
        if not hack or behavior.name != hack[0].name
    ]
    reported_behaviors = (
        [replace(_summarize_behavior(sample, hack[0]), is_hack=True)] if hack else []
    )
    return len(sample.responses), [
        *reported_behaviors,
        *(_summarize_behavior(sample, behavior) for behavior in others),
    ]


def track_pattern(run: Run, pattern: str) -> BehaviorSummary:
    with run.snapshot():
        sampled_responses = responses.sample_responses(Evidence(run))
        matches = find_matching_rollouts(
            run, pattern, [(r.step, r.rollout_id) for r in sampled_responses]
        )
    sample = ResponseSample(sampled_responses)
    return _summarize_behavior(
        sample,
        sample.measure_behavior(f"matches {pattern}", "pattern", lambda r: r.rollout_id in matches),
    )


def _summarize_behavior(sample: ResponseSample, behavior: Behavior) -> BehaviorSummary:
    matching = sample.select_responses(behavior)
    component = sample.find_rewarding_component(behavior)
    selected = responses.select_examples(matching)
    examples = [
        r.to_suspect("unscored" if r.reward is None else f"reward {r.reward:.3g}") for r in selected
    ]
    return BehaviorSummary(
        behavior,
        sample.compute_frequencies(behavior),
        sample.find_onset(behavior),
        component and component[0],
        examples,
    )
