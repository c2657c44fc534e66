"""Supervised warmup, since a small model never samples a task's output format by chance."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from trainer.algorithms.schedule import compute_lr_factor
from trainer.config import RunConfig
from trainer.config.update_settings import AdvantageSettings, LossSettings, ScheduleSettings
from trainer.datafiles import DatasetRow
from trainer.models.packing import PromptRollout
from trainer.optimization.algorithm import Algorithm
from trainer.optimization.forward_backward import accumulate_gradient
from trainer.optimization.learner import compute_total_norm
from trainer.runtime.processes import DistributedContext
from trainer.runtime.state import RandomStream, create_rng

_SCHEDULE = ScheduleSettings(name="linear", warmup_fraction=0.1, warmup_from=0.1, final_ratio=0.1)


def run_warmup(
    config: RunConfig,
    algorithm: Algorithm,
    processes: DistributedContext,
    rows: Sequence[DatasetRow],
    build_demonstrations: Callable[[list[DatasetRow], int], list[PromptRollout]],
) -> Iterator[float]:
    """Run the warmup, yielding each update's cross-entropy, then reset the optimizer state."""
    settings, learner = config.warmup, algorithm.policy
    # At a ratio of 1, the policy gradient with advantage 1 is the cross-entropy's gradient.
    supervised_config = config.model_copy(
        update={"loss": LossSettings(value_coef=0), "advantage": AdvantageSettings()}
    )
    size = settings.batch_size
    epochs = range(-(-settings.steps * size // len(rows)))
    order = np.concatenate(
        [
            create_rng(config.seed, RandomStream.WARMUP, epoch).permutation(len(rows))
            for epoch in epochs
        ]
    )
    for step in range(settings.steps):
        items = build_demonstrations(
            [rows[int(i)] for i in order[step * size : (step + 1) * size]], step * size
        )
        rollouts = [rollout for _, rollout in items]
        for rollout in rollouts:
            rollout.advantage = np.ones(len(rollout.token_ids))
            rollout.value = rollout.value_target = np.zeros(len(rollout.token_ids))
        with learner.override_temperature(1.0):
            accumulate_gradient(learner, items, supervised_config, 0.0, processes)
        learning_rate = settings.lr * compute_lr_factor(_SCHEDULE, step, settings.steps)
        learner.apply_gradient(compute_total_norm(learner.compute_layer_norms()), learning_rate)
        logp = [r.logp_old[r.loss_mask] for r in rollouts if r.logp_old is not None]
        yield -float(np.concatenate(logp).mean())
    learner.optimizer.state.clear()
    algorithm.load_warmup_weights(algorithm.get_policy_weights())
