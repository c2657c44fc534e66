"""A buffer of unwritten rollouts by step, since a group's rows may not be adjacent."""

import math
from collections import defaultdict
from collections.abc import Iterator

from rollscope import InputError, rollout_parser
from rollscope.records import Group
from workbench.importers.dump_rows import DumpDataset
from workbench.importers.items import ImportedFile, ImportedRollout

_CHUNK_BYTES = 64 * 2**20
_BYTES_PER_ROLLOUT, _BYTES_PER_TOKEN = 3000, 200
_SHORT_DUMP_SECONDS = 60.0

SplitKey = tuple[int, bool]
"""A step, and whether the rollouts are its evaluation's."""


class SampleBuffer:
    def __init__(self, dataset: DumpDataset) -> None:
        self.count, self.dataset = 0, dataset
        self._buffered: dict[SplitKey, list[tuple[str, Group]]] = defaultdict(list)
        self._written: dict[SplitKey, int] = {}
        self._growth: dict[SplitKey, tuple[int, float]] = {}
        """The number of buffered rollouts, and the time at which it last changed."""
        self._latest, self._size = (0, False), 0
        self.lacking_totals: set[SplitKey] = set()
        """The steps whose table has no total reward."""
        self.reward_columns: dict[str, None] = {}
        """The candidate reward columns of those tables, in order, even if they were empty."""

    def __bool__(self) -> bool:
        return self.count > 0

    @property
    def is_full(self) -> bool:
        return self._size > _CHUNK_BYTES

    def has_step(self, sample: ImportedRollout) -> bool:
        key = (sample.step, sample.evaluation)
        return key in self._written or key in self._buffered

    def add_rollout(self, sample: ImportedRollout, input_file: ImportedFile) -> None:
        try:
            key, group = rollout_parser.parse_rollout(
                sample.rollout, self.count, self.dataset.slice_by
            )
        except InputError as error:
            input_file.report_skipped(f"rollouts where {error}", sample.location)
            return
        self.dataset.observe_group(group)
        self.count += 1
        self._latest = (sample.step, sample.evaluation)
        self._buffered[self._latest].append((key, group))
        if sample.needs_total:
            self.lacking_totals.add(self._latest)
            self.reward_columns |= dict.fromkeys(sample.rollout["components"] or ())
        self._size += len(group.prompt) + len(group.rollouts[0].response) + _BYTES_PER_ROLLOUT
        self._size += _BYTES_PER_TOKEN * len(group.rollouts[0].loss_mask)

    def rewind_to(self, step: int) -> None:
        """Forget the steps that a restart supersedes."""
        self._written = {key: count for key, count in self._written.items() if key[0] <= step}

    def discard_waiting(self, first_step: int, evaluation: bool) -> None:
        """Remove the unwritten rollouts of one split from `first_step` on."""
        for key in [k for k in self._buffered if k[0] >= first_step and k[1] == evaluation]:
            del self._buffered[key]
            self._growth.pop(key, None)

    def get_latest_keys(self) -> set[SplitKey]:
        """Return the key to hold back in the middle of a file, unless it is the only one."""
        return {self._latest} if len(self._buffered) > 1 else set()

    def get_incomplete_keys(self, now: float) -> set[SplitKey]:
        """Return the steps whose dump may be incomplete: it just grew, or is last and short."""
        incomplete_keys = set()
        for key, rollouts in self._buffered.items():
            count, since = self._growth.get(key, (0, now))
            if count != len(rollouts):
                self._growth[key] = len(rollouts), now
                incomplete_keys.add(key)
            elif now - since < _SHORT_DUMP_SECONDS and self._is_last_and_short(key):
                incomplete_keys.add(key)
        return incomplete_keys

    def pop_groups(self, held: set[SplitKey]) -> Iterator[tuple[SplitKey, list[Group], bool]]:
        """Yield each step's groups not in `held`, and whether they are the step's first."""
        self._size = 0
        keys = sorted(self._buffered.keys() - held)
        for key in keys:
            self.dataset.find_varying_columns(self._buffered[key])
        for key in keys:
            rollouts, before = self._buffered.pop(key), self._written.get(key, 0)
            self._written[key] = before + len(rollouts)
            self._growth.pop(key, None)
            groups = rollout_parser.merge_groups(rollouts)
            for group in groups:
                self.dataset.complete_group(group)
            yield key, groups, not before

    def _is_last_and_short(self, key: SplitKey) -> bool:
        step, evaluation = key
        if any(other > step for other, kind in self._buffered if kind == evaluation):
            return False
        sizes = (count for (_, kind), count in self._written.items() if kind == evaluation)
        return len(self._buffered[key]) < max(sizes, default=math.inf)
