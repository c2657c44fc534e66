"""Asynchronous generation of later batches while the current one trains.

Batches are trained in the order in which they were drawn, so there is no bias toward short
responses and the data position is one number. Prefetched batches are regenerated after a resume.
"""

import time
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool

from rollscope.records import Group
from trainer.config import RunConfig
from trainer.rollouts.generation import GroupRequest
from trainer.rollouts.mixture_generator import MixtureGenerator
from trainer.runtime.processes import DistributedContext
from trainer.runtime.timers import StepTimer

_MAX_THREADS = 512
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class _GenerationResult:
    groups: list[Group]
    queue_seconds: float
    finished_at: float


@dataclass(frozen=True)
class _GenerationJob:
    result: "AsyncResult[_GenerationResult]"
    timer: StepTimer

    @property
    def phase(self) -> str:
        return (
            self.timer.current_phase
            if self.timer.current_phase in ("generate", "tools")
            else "wait"
        )

    def await_result(self, timer: StepTimer) -> _GenerationResult:
        """Wait for the job, charging `timer` to the job's phase so that a hang names its cause."""
        while not self.result.ready():
            with timer.time_phase(phase := self.phase):
                while not self.result.ready() and self.phase == phase:
                    self.result.wait(_POLL_SECONDS)
        with timer.time_phase("wait"):
            return self.result.get()


class RolloutPipeline:
    def __init__(
        self, config: RunConfig, generator: MixtureGenerator, processes: DistributedContext
    ) -> None:
        settings, batch = config.asynchronous, config.batch
        self._generator, self._processes = generator, processes
        concurrent_groups = batch.groups * (settings.staleness_bound + 1)
        if limit := settings.max_concurrent_rollouts:
            concurrent_groups = max(1, limit // batch.group_size // processes.count)
        # With a job each, groups do not wait for each other, but the engine must batch them.
        job_per_group = generator.engine.interleaves and settings.staleness_bound > 0
        self._groups_per_job = 1 if job_per_group else concurrent_groups
        # Its threads are daemons, so a request to a silent server does not hold up the exit.
        self._pool = ThreadPool(min(concurrent_groups, _MAX_THREADS) if job_per_group else 1)
        self._jobs: dict[int, list[_GenerationJob]] = {}

    def submit_batch(self, batch: list[GroupRequest]) -> None:
        """Queue this process's groups of `batch`, unless they are already queued."""
        if batch[0].group_id not in self._jobs:
            local_requests, size = self._processes.get_local_items(batch), self._groups_per_job
            self._jobs[batch[0].group_id] = [
                self._submit_job(local_requests[first : first + size])
                for first in range(0, len(local_requests), size)
            ]

    def wait_for_batch(self, batch: list[GroupRequest], timer: StepTimer) -> list[Group]:
        results = [job.await_result(timer) for job in self._jobs.pop(batch[0].group_id)]
        now = time.monotonic()
        for result in results:
            for group in result.groups:
                for rollout in group.rollouts:
                    rollout.queue_seconds = result.queue_seconds + now - result.finished_at
        return [group for result in results for group in result.groups]

    def cancel_jobs(self) -> None:
        """Cancel queued jobs. Running jobs end when the engine is closed."""
        self._pool.terminate()

    def _submit_job(self, requests: list[GroupRequest]) -> _GenerationJob:
        timer, queued_at = StepTimer(wait_for_gpu=False), time.monotonic()

        def run_job() -> _GenerationResult:
            queue_seconds = time.monotonic() - queued_at
            return _GenerationResult(
                self._generator.generate_groups(requests, timer), queue_seconds, time.monotonic()
            )

        return _GenerationJob(self._pool.apply_async(run_job), timer)
