"""Detects where rollout dumps repeat steps because the trainer resumed."""

import re
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

from workbench.importers.items import ImportedRollout

_SHARD_NAME = re.compile(r"(?:rank|shard|worker|part)[-_]?\d", re.I)


class DumpSequence:
    """The steps of one split's rollouts, in the order in which they are read.

    A step also recurs in a sharded dump or a table that is sorted by another column. After the
    first such recurrence, no later one counts as a resume.
    """

    def __init__(self) -> None:
        self.rollout_count = 0
        self._prompts: dict[int, set[int]] = defaultdict(set)
        self._counts: dict[Path, Counter[int]] = defaultdict(Counter)
        self._previous: tuple[Path, int] | None = None
        self._is_ordered = True

    def observe_rollout(self, sample: ImportedRollout, path: Path) -> bool:
        """Add the rollout, and return whether it is the first one after a resume."""
        self.rollout_count += 1
        self._is_ordered &= not sample.asynchronous
        if not self._is_ordered:
            return False
        prompt = hash(str(sample.rollout.get("prompt_id") or sample.rollout.get("prompt")))
        is_resume = False
        if self._previous and self._previous != (path, sample.step):
            if sample.step <= self._previous[1] and not sample.rewritten:
                is_resume = self._is_ordered = self._is_resume(sample, path, prompt)
            if is_resume or sample.rewritten:
                self._rewind_to(sample.step)
        self._previous = path, sample.step
        self._prompts[sample.step].add(prompt)
        self._counts[path][sample.step] += 1
        return is_resume

    def _is_resume(self, sample: ImportedRollout, path: Path, prompt: int) -> bool:
        if sample.step not in self._prompts or _SHARD_NAME.search("/".join(path.parts[-2:])):
            return False
        if path in self._counts and not _is_regular(self._counts[path]):
            return False
        # Shards and evaluation sets have different prompts, and begin at the same step.
        is_midway = not sample.evaluation and sample.step > min(self._prompts)
        return is_midway or prompt in self._prompts[sample.step]

    def _rewind_to(self, first_step: int) -> None:
        for by_step in (self._prompts, *self._counts.values()):
            for step in [step for step in by_step if step >= first_step]:
                del by_step[step]


def _is_regular(counts: Counter[int]) -> bool:
    """Whether a file has evenly spaced batches of one size. A crash may have cut the last."""
    sizes = set(list(counts.values())[:-1])
    strides = {later - earlier for earlier, later in pairwise(counts)}
    return len(sizes) == len(strides) == 1 and min(sizes) > 1
