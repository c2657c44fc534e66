"""Generation for the datasets of a run, whose rollouts share each call of the engine."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from rollscope.records import Group
from trainer.datafiles import DatasetRow
from trainer.inference.sampling import InferenceEngine
from trainer.models.packing import PromptRollout
from trainer.rollouts.episodes import run_episodes
from trainer.rollouts.generation import GroupRequest, RolloutGenerator
from trainer.runtime.timers import StepTimer


class MixtureGenerator:
    """Generates one process's groups. Any thread may generate; only the main one rewards."""

    def __init__(self, generators: Mapping[str | None, RolloutGenerator]) -> None:
        """`generators` has one for each `DatasetRow.source`. They share an engine."""
        self._generators, self._first = generators, next(iter(generators.values()))
        self.engine: InferenceEngine = self._first.engine
        self.context = self._first.context

    def generate_groups(
        self, requests: list[GroupRequest], timer: StepTimer, training: bool = True
    ) -> list[Group]:
        episodes, batches = {}, []
        for generator, indices in self._partition_rows(r.row for r in requests).items():
            created = generator.create_episodes([requests[i] for i in indices], timer, training)
            episodes |= dict(zip(indices, created, strict=True))
            batches.append((generator.runner, [episode for group in created for episode in group]))
        run_episodes(batches, lambda active: self._first.sample_turns(active, training), timer)
        with timer.time_phase("generate"):
            return [
                self._generators[request.row.source].build_group(request, episodes[i], training)
                for i, request in enumerate(requests)
            ]

    def assign_rewards(
        self, requests: list[GroupRequest], groups: list[Group], timer: StepTimer, training: bool
    ) -> None:
        for generator, indices in self._partition_rows(r.row for r in requests).items():
            generator.assign_rewards(
                [requests[i] for i in indices], [groups[i] for i in indices], timer, training
            )

    def build_demonstrations(self, rows: list[DatasetRow], first_key: int) -> list[PromptRollout]:
        demonstrations = []
        for generator, indices in self._partition_rows(rows).items():
            key = first_key + len(demonstrations)
            demonstrations += generator.build_demonstrations([rows[i] for i in indices], key)
        return demonstrations

    def _partition_rows(self, rows: Iterable[DatasetRow]) -> dict[RolloutGenerator, list[int]]:
        indices = defaultdict(list)
        for index, row in enumerate(rows):
            indices[self._generators[row.source]].append(index)
        return indices
