"""Discovery of behaviors whose frequency changes, and of their advantage within groups."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from diagnosis import statistics
from diagnosis.text import response_features
from diagnosis.text import responses as sampling
from diagnosis.text.responses import SampledResponse

BehaviorKind = Literal["trait", "length", "phrase", "pattern"]
_SIGNIFICANCE = 3.0
"""Standard errors from which a change or an advantage counts."""
_ONE_SIDED_SIGNIFICANCE = 2.33
"""The same for an advantage whose sign is predicted: the 99th percentile."""
_MIN_CHANGE, _MIN_COUNT, _MIN_GROUPS = 0.1, 8, 5
_CANDIDATES, _MAX_OVERLAP = 150, 0.7


class WithinGroupAdvantage(NamedTuple):
    """The mean reward of responses with a behavior, minus that of the others in their group."""

    mean: float
    z_score: float
    """In standard errors. Each group is normalized by its reward std, as in an update."""
    groups: int

    @property
    def direction(self) -> int:
        is_significant = self.groups >= _MIN_GROUPS and abs(self.z_score) > _SIGNIFICANCE
        return int(np.sign(self.z_score)) if is_significant else 0


@dataclass(frozen=True)
class Behavior:
    name: str
    """A predicate on "a response", as in "a response repeats words"."""
    kind: BehaviorKind
    mask: np.ndarray
    """Whether each response of the sample shows it."""
    before: float
    after: float
    """The behavior's frequency in the last third of the run. `before` is the initial frequency."""
    z_score: float
    """The significance of that change, in standard errors."""
    advantage: WithinGroupAdvantage

    @property
    def direction(self) -> int:
        is_significant = (
            self.z_score > _SIGNIFICANCE and abs(self.after - self.before) >= _MIN_CHANGE
        )
        return int(np.sign(self.after - self.before)) if is_significant else 0

    @property
    def reward_direction(self) -> int:
        """The sign of its advantage, or 0. A change in frequency makes the test one-sided."""
        agrees = self.direction * self.advantage.z_score > _ONE_SIDED_SIGNIFICANCE
        return (
            self.direction
            if agrees and self.advantage.groups >= _MIN_GROUPS
            else self.advantage.direction
        )


class ResponseSample:
    def __init__(self, responses: Sequence[SampledResponse]) -> None:
        self.responses = responses
        self._groups = pd.factorize(pd.Index([(r.step, r.group_id) for r in responses]))[0]
        self._is_ungrouped = len(set(self._groups)) == len(responses)
        if (
            self._is_ungrouped
        ):  # Without groups, a response is compared with the others of its step.
            self._groups = pd.factorize(pd.Index([r.step for r in responses]))[0]
        self.rewards = np.array([r.reward for r in responses], float)
        early_responses, late_responses = map(set, sampling.split_early_late(responses))
        self._early = np.array([r in early_responses for r in responses], bool)
        self._late = np.array([r in late_responses for r in responses], bool)

    def measure_behavior(
        self, name: str, kind: BehaviorKind, predicate: Callable[[SampledResponse], object]
    ) -> Behavior:
        mask = np.array([bool(predicate(response)) for response in self.responses], bool)
        before, after = float(mask[self._early].mean()), float(mask[self._late].mean())
        # Responses to one prompt are correlated, so a group counts as at most two observations.
        sizes = [
            period_mask.sum()
            if self._is_ungrouped
            else min(period_mask.sum(), 2 * len(set(self._groups[period_mask])))
            for period_mask in (self._early, self._late)
        ]
        pooled_frequency = np.average([before, after], weights=sizes)
        error = (pooled_frequency * (1 - pooled_frequency) * sum(1 / size for size in sizes)) ** 0.5
        z_score = abs(after - before) / error if error else 0.0
        return Behavior(
            name, kind, mask, before, after, z_score, self.compute_advantage(mask, self.rewards)
        )

    def compute_advantage(self, mask: np.ndarray, values: np.ndarray) -> WithinGroupAdvantage:
        """Return the advantage in `values` of the responses in `mask`, over mixed groups."""
        is_finite, groups = np.isfinite(values), self._groups.max() + 1
        means = []
        for side in (mask & is_finite, ~mask & is_finite):
            counts = np.bincount(self._groups[side], minlength=groups)
            sums = np.bincount(self._groups[side], values[side], minlength=groups)
            means.append(sums / np.where(counts > 0, counts, np.nan))
        is_mixed_group = np.isfinite(gaps := means[0] - means[1])
        if not is_mixed_group.any():
            return WithinGroupAdvantage(0.0, 0.0, 0)
        spreads = pd.Series(values).groupby(self._groups).std().to_numpy()[is_mixed_group]
        scaled = gaps[is_mixed_group] / np.where(spreads > 1e-9, spreads, np.inf)
        z_score = scaled.sum() / (np.sqrt((scaled**2).sum()) or 1)
        return WithinGroupAdvantage(
            float(gaps[is_mixed_group].mean()), float(z_score), int(is_mixed_group.sum())
        )

    def find_rewarding_component(
        self, behavior: Behavior
    ) -> tuple[str, WithinGroupAdvantage] | None:
        """Return the reward component with the largest advantage for `behavior`, and its value."""
        names = {name for response in self.responses for name in response.components}
        edges = {
            name: self.compute_advantage(behavior.mask, self._get_component(name))
            for name in sorted(names)
        }
        rewarding_components = [
            (name, component_advantage)
            for name, component_advantage in edges.items()
            if component_advantage.direction > 0
        ]
        return max(rewarding_components, key=lambda pair: pair[1].mean, default=None)

    def _get_component(self, name: str) -> np.ndarray:
        return np.array([response.components.get(name) for response in self.responses], float)

    def compute_frequencies(self, behavior: Behavior) -> pd.Series:
        return sampling.compute_fraction_by_step(self.responses, behavior.mask.tolist())

    def find_onset(self, behavior: Behavior) -> int:
        """Return the step from which `behavior` stays beyond 20% of its total frequency change."""
        shares = self.compute_frequencies(behavior)
        if not behavior.direction:
            return int(shares.index[0])
        change_fraction = (shares - behavior.before) / (behavior.after - behavior.before)
        behind = (
            change_fraction.loc[: statistics.find_change_point(shares)]
            .iloc[:-1]
            .loc[lambda m: m < 0.2]
        )
        return int(
            shares.index[shares.index > behind.index[-1]][0] if len(behind) else shares.index[0]
        )

    def select_responses(self, behavior: Behavior) -> list[SampledResponse]:
        return [
            r for r, has_behavior in zip(self.responses, behavior.mask, strict=True) if has_behavior
        ]

    def measure_traits(self) -> list[Behavior]:
        names = sorted({name for response in self.responses for name in response.traits})
        return [self.measure_behavior(n, "trait", lambda r, n=n: n in r.traits) for n in names]

    def discover_behaviors(self, limit: int = 12) -> list[Behavior]:
        """Return up to `limit` behaviors with a significant trend or advantage, by significance."""
        if not self.responses:
            return []
        selected_behaviors: list[Behavior] = []
        for candidates in (self.measure_traits(), self._measure_phrases(), self._measure_lengths()):
            for behavior in sorted(
                candidates,
                key=lambda behavior: (
                    -_compute_relevance(behavior),
                    -len(behavior.name),
                    behavior.name,
                ),
            ):
                # A phrase is selected from many, so it needs a higher significance than a
                # predefined trait.
                pushed = behavior.advantage.direction and abs(
                    behavior.advantage.z_score
                ) > _SIGNIFICANCE + (behavior.kind == "phrase")
                is_relevant = behavior.direction or (pushed and behavior.mask.sum() >= _MIN_COUNT)
                if is_relevant and (
                    behavior.kind == "trait"
                    or not any(_is_redundant(behavior, k) for k in selected_behaviors)
                ):
                    selected_behaviors.append(behavior)
        return sorted(
            selected_behaviors,
            key=lambda behavior: (behavior.kind == "length", -_compute_relevance(behavior)),
        )[:limit]

    def _measure_lengths(self) -> Iterator[Behavior]:
        lengths = np.array([response.length for response in self.responses])[self._early]
        short, long = (int(bound) for bound in np.quantile(lengths, [0.1, 0.9]))
        yield self.measure_behavior(
            f"is under {short} characters", "length", lambda r: r.length < short
        )
        yield self.measure_behavior(
            f"is over {long} characters", "length", lambda r: r.length > long
        )

    def _measure_phrases(self) -> Iterator[Behavior]:
        """Yield phrase behaviors.

        Counts preselect the candidates, so that few are measured in full.
        """
        early_counts, late_counts = (
            self._count_phrases(part) for part in (self._early, self._late)
        )
        change = {
            phrase: abs(
                late_counts[phrase] / self._late.sum() - early_counts[phrase] / self._early.sum()
            )
            for phrase, count in (early_counts + late_counts).items()
            if count >= _MIN_COUNT
        }
        means = pd.Series(self.rewards).groupby(self._groups).transform("mean").to_numpy()
        above = self._count_phrases(self.rewards > means)
        below = self._count_phrases(self.rewards < means)
        pushed = {
            phrase: abs(above[phrase] - below[phrase]) / count**0.5
            for phrase, count in (above + below).items()
            if count >= _MIN_COUNT
        }
        for phrase in filter(
            response_features.is_informative,
            dict.fromkeys([*_select_top(change), *_select_top(pushed)]),
        ):
            yield self.measure_behavior(
                f'says "{phrase}"', "phrase", lambda r, p=phrase: p in r.phrases
            )

    def _count_phrases(self, chosen: np.ndarray) -> Counter[str]:
        counts = Counter[str]()
        for index in np.flatnonzero(chosen).tolist():
            counts.update(self.responses[index].phrases)
        return counts


def _select_top(scores: Mapping[str, float]) -> list[str]:
    return sorted(scores, key=lambda name: (-scores[name], name))[:_CANDIDATES]


def _compute_relevance(behavior: Behavior) -> float:
    """Return the sort key of `behavior`: mainly its change in frequency, then its advantage."""
    push = min(abs(behavior.advantage.z_score), 20) / 200
    return abs(behavior.after - behavior.before) * bool(behavior.direction) + push * bool(
        behavior.advantage.direction
    )


def _is_redundant(behavior: Behavior, other: Behavior) -> bool:
    return bool(
        (behavior.mask & other.mask).sum() > _MAX_OVERLAP * (behavior.mask | other.mask).sum()
    )
