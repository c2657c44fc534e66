"""One optimization step. PPO, A2C, GRPO and RLOO differ only in settings."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rollscope.records import Group, Rollout, Update, summarize_rollout
from trainer.algorithms import kl
from trainer.algorithms.advantages import compute_loss_scale
from trainer.algorithms.losses import CustomLoss
from trainer.algorithms.schedule import compute_lr_factor
from trainer.config import RunConfig
from trainer.models.checksums import compute_checksum
from trainer.models.factory import Networks
from trainer.models.packing import PromptRollout
from trainer.models.sharding import distribute_like, get_local_shard
from trainer.optimization import advantage_estimation
from trainer.optimization.forward_backward import (
    POLICY_FIELDS,
    REFERENCE_FIELDS,
    accumulate_gradient,
    assign_network_outputs,
)
from trainer.optimization.learner import Learner, compute_total_norm
from trainer.runtime.processes import DistributedContext
from trainer.runtime.state import RandomStream, TrainerState, create_rng
from trainer.runtime.timers import StepTimer

GradientInspector = Callable[
    [Learner, list[PromptRollout], Update, list[Group], TrainerState], bool
]
"""Called with each gradient before the optimizer step. Returns whether to apply it."""


class Algorithm:
    def __init__(
        self,
        config: RunConfig,
        networks: Networks,
        processes: DistributedContext,
        custom_loss: CustomLoss | None = None,
    ) -> None:
        self._config, self._processes, self.reference = config, processes, networks.reference
        common_arguments = (processes, processes.gradient_checkpointing)
        self.policy = Learner(
            "policy", networks.policy, config.optimizer, *common_arguments, custom_loss
        )
        self.learners = [self.policy]
        if networks.critic:
            self.learners += [
                Learner("critic", networks.critic, config.critic.optimizer, *common_arguments)
            ]
        self.warmup_weights: dict[str, Tensor] = {}
        """The policy's weights after any warmup, on the main process."""

    def get_policy_weights(self) -> dict[str, Tensor]:
        """Return the trainable language model weights, excluding the value head."""
        return {n: w for n, w in self.policy.weights.items() if n.startswith("model.")}

    def compute_fingerprint(self) -> dict[str, int]:
        """Return checksums of the weights and optimizer state. All processes must call this."""
        states_by_name = {
            "weights": [learner.weights for learner in self.learners],
            "optimizer": [learner.get_optimizer_state() for learner in self.learners],
        }

        def sum_checksums(states: Sequence[Mapping[str, Tensor]]) -> int:
            tensors = [tensor for state in states for tensor in state.values()]
            local_tensors = (
                t for t in tensors if self._processes.is_main or isinstance(t, DTensor)
            )
            return (
                sum(
                    self._processes.gather_items(
                        [compute_checksum(get_local_shard(t)) for t in local_tensors]
                    )
                )
                % 2**32
            )

        return {name: sum_checksums(states) for name, states in states_by_name.items()}

    @torch.no_grad()
    def load_warmup_weights(self, weights: dict[str, Tensor]) -> None:
        """Copy the warmup `weights` into the reference, and into a critic of the same model."""
        self.warmup_weights = self._processes.gather_tensors_to_main(weights, copy=True)
        if self.reference:
            for name, value in weights.items():
                weight = self.reference.get_parameter(name)
                weight.copy_(distribute_like(weight, value))
        if self._config.critic.model in (None, self._config.model.name):
            for critic in self.learners[1:]:
                critic.load_weights(critic.weights | weights)

    def split_minibatches(
        self, groups: list[Group], step: int
    ) -> list[tuple[int, list[PromptRollout]]]:
        """Return each update's epoch and rollouts. An epoch's last minibatch may be smaller."""
        batch, items, minibatches = self._config.batch, _get_kept_rollouts(groups), []
        for epoch in range(batch.epochs if items else 0):
            order = np.arange(len(items))
            if batch.shuffle:
                create_rng(self._config.seed, RandomStream.MINIBATCH, step, epoch).shuffle(order)
            if size := batch.minibatch_size:
                index_chunks = np.split(order, range(size, len(order), size))
            else:
                index_chunks = np.array_split(order, min(batch.minibatches, len(order)))
            minibatches += [
                (epoch, [items[i] for i in np.sort(indices)]) for indices in index_chunks
            ]
        return minibatches

    def compute_logprobs(self, groups: list[Group], updates: int, timer: StepTimer) -> None:
        """Fill in the reference's and the old policy's log-probabilities, and the values."""
        config = self._config
        items = _get_kept_rollouts(groups)
        budget = self._config.batch.micro_tokens
        for _, rollout in items:
            rollout.trainer_temperature = config.trainer_temperature
        if self.reference:
            with timer.time_phase("reference"):
                assign_network_outputs(
                    self.reference, REFERENCE_FIELDS, items, budget, self._processes
                )
        # A single update computes the old log-probabilities, unless the advantages need them.
        kl_in_advantages = config.kl.coef and config.kl.placement != "loss"
        if updates > 1 or config.critic.kind != "none" or kl_in_advantages:
            with timer.time_phase("old_policy"):
                for learner in self.learners:
                    assign_network_outputs(
                        learner.network, POLICY_FIELDS, items, budget, self._processes
                    )

    def estimate_advantages(self, groups: list[Group], state: TrainerState) -> None:
        config, kept_count = self._config, sum(group.kept for group in groups)
        scale = compute_loss_scale(kept_count, len(groups), config.filter.loss_scaling)
        if state.step + 1 >= config.faults.from_step:
            scale *= config.faults.loss_scale
        advantage_estimation.assign_penalties(
            [rollout for _, rollout in _get_kept_rollouts(groups)], config, state.kl_coef
        )
        advantage_estimation.assign_advantages(groups, config, scale)

    def run_updates(
        self,
        groups: list[Group],
        minibatches: list[tuple[int, list[PromptRollout]]],
        state: TrainerState,
        inspect_gradient: GradientInspector,
    ) -> list[Update]:
        """Run an optimizer step per minibatch and learner, then update the KL coefficient."""
        updates, rollouts = [], [rollout for _, rollout in _get_kept_rollouts(groups)]
        for index, (epoch, minibatch) in enumerate(minibatches):
            for learner in self.learners:
                update = self._run_backward(learner, minibatch, index, epoch, state)
                should_apply = inspect_gradient(learner, minibatch, update, groups, state)
                update.applied = should_apply and learner.apply_gradient(
                    update.grad_norm, update.lr
                )
                learner.optimizer.zero_grad()
                updates.append(update)
            state.updates_done += 1
        if rollouts[0].kl_penalty is None:  # The update computed logp_old.
            advantage_estimation.assign_penalties(rollouts, self._config, state.kl_coef)
        self.adapt_kl(rollouts, len(minibatches[0][1]), state)
        return updates

    def _compute_lr(self, learner: Learner, state: TrainerState) -> float:
        schedule, batch = learner.settings.schedule, self._config.batch
        total_steps = self._config.total_steps
        if schedule.unit == "step":
            return learner.settings.lr * compute_lr_factor(schedule, state.step, total_steps)
        minibatches = batch.minibatches
        if batch.minibatch_size:
            minibatches = math.ceil(batch.groups * batch.group_size / batch.minibatch_size)
        total = total_steps * batch.epochs * minibatches
        return learner.settings.lr * compute_lr_factor(schedule, state.updates_done, total)

    def _run_backward(
        self,
        learner: Learner,
        minibatch: list[PromptRollout],
        index: int,
        epoch: int,
        state: TrainerState,
    ) -> Update:
        statistics = accumulate_gradient(
            learner, minibatch, self._config, state.kl_coef, self._processes
        )
        layer_norms = learner.compute_layer_norms()
        return Update(
            index,
            learner.name,
            statistics.pop("loss"),
            compute_total_norm(layer_norms),
            lr=self._compute_lr(learner, state),
            epoch=epoch,
            rollout_ids=[rollout.rollout_id for _, rollout in minibatch],
            tokens=sum(int(rollout.loss_mask.sum()) for _, rollout in minibatch),
            statistics=statistics,
            layer_norms=layer_norms,
        )

    def adapt_kl(self, rollouts: list[Rollout], minibatch_size: int, state: TrainerState) -> None:
        settings = self._config.kl
        if settings.target is None or not settings.reference:
            return
        divergence = float(
            np.mean([summarize_rollout(rollout)["kl"] or 0.0 for rollout in rollouts])
        )
        by_epoch = settings.adapt_every == "epoch"
        sizes = [minibatch_size] * self._config.batch.epochs if by_epoch else [len(rollouts)]
        for size in sizes:
            state.kl_coef = kl.adapt_coefficient(
                state.kl_coef, divergence, settings.target, size, settings.horizon
            )


def _get_kept_rollouts(groups: list[Group]) -> list[PromptRollout]:
    return [(g.prompt_token_ids, r) for g in groups for r in g.rollouts if r.kept]
