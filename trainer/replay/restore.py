"""Reapplying recorded updates from a checkpoint, for a replay or an exact fork."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from rollscope import InputError
from rollscope.records import Group
from store import Run, replays
from store.read.decoding import BATCH_TABLES, decode_batch, read_batch
from store.replays import ReplayableUpdate
from trainer.checkpoints import manifest, serialization
from trainer.config import RunConfig, build_config
from trainer.config.code_trust import get_last_launch
from trainer.config.update_settings import CriticSettings
from trainer.launch_spec import LaunchSpec
from trainer.models.factory import build_critic, build_networks, load_tokenizer
from trainer.models.packing import PromptRollout
from trainer.models.versions import pin_models
from trainer.optimization import advantage_estimation
from trainer.optimization.algorithm import Algorithm
from trainer.optimization.custom_loss import load_custom_loss
from trainer.optimization.forward_backward import accumulate_gradient
from trainer.optimization.learner import Learner, compute_total_norm
from trainer.replay.gradient_monitor import record_norm
from trainer.reporting import environment
from trainer.rollouts.prompt_queue import advance_data_state
from trainer.runtime.processes import DistributedContext
from trainer.runtime.state import TrainerState
from trainer.tasks.code_loader import CodeLoader

_UPDATES = """
    SELECT u.step, u.model, u.update_index, u.grad_norm, u.rollout_ids, u.lr, u.applied,
           coalesce(s.value, 0) AS kl_coef
    FROM updates u LEFT JOIN signals s ON s.step = u.step AND s.name = 'kl_coef'
    WHERE u.step = ? ORDER BY u.update_index, u.model DESC"""
_UPDATE_SECONDS = """
    SELECT coalesce(sum(seconds), 0) AS seconds FROM timings
    WHERE phase = 'update' AND step BETWEEN ? AND ?"""


@dataclass(frozen=True)
class RestoredUpdate:
    """The weights and batch as they were just before a recorded update."""

    config: RunConfig
    processes: DistributedContext
    learner: Learner
    groups: list[Group]
    """The whole step's batch."""
    target: ReplayableUpdate
    origin: str
    """Where the weights came from."""

    def compute_gradient_norm(self, minibatch: list[PromptRollout]) -> float:
        """Compute the gradient of `minibatch` on the weights, and return its norm."""
        self.learner.optimizer.zero_grad()
        arguments = (self.config, self.target.kl_coef, self.processes)
        accumulate_gradient(self.learner, minibatch, *arguments)
        return compute_total_norm(self.learner.compute_layer_norms())


def select_rollouts(groups: list[Group], rollout_ids: list[int]) -> list[PromptRollout]:
    items = {r.rollout_id: (g.prompt_token_ids, r) for g in groups for r in g.rollouts}
    return [items[rollout_id] for rollout_id in rollout_ids if rollout_id in items]


def restore_update(
    run: Run,
    config: RunConfig,
    target: ReplayableUpdate,
    print_status: Callable[[str], None],
    code: CodeLoader,
) -> RestoredUpdate:
    """Restore the state before `target`, loading only its model. `code` loads a custom loss."""
    config, processes = pin_models(config, get_last_launch(run)), DistributedContext(config)
    for warning in environment.get_busy_gpu_warnings(processes.device):
        print_status(f"warning: {warning}")
    learner = _build_learner(config, target.model, processes, code)
    path = target.get_directory(run.path)
    if any(
        _is_same_update(spike, target) for spike in replays.list_spikes(run.path)
    ) and not manifest.find_integrity_error(path):
        serialization.restore_weights(path, learner)
        groups = decode_batch({n: pq.read_table(path / f"{n}.parquet") for n in BATCH_TABLES})
        return RestoredUpdate(
            config, processes, learner, groups, target, "the weights kept at the spike"
        )

    start, checkpoint, damaged_checkpoints = manifest.find_valid_checkpoint(run, target.step - 1)
    for warning in damaged_checkpoints:
        print_status(f"warning: {warning}")
    if checkpoint:
        serialization.restore_weights(checkpoint, learner)
    elif run.info().fork_step or config.warmup.steps:
        steps = ", ".join(map(str, run.checkpoints())) or "none"
        raise InputError(
            f"No checkpoint exists before step {target.step}. Available checkpoints: {steps}."
        )
    (cost,) = run.rows(_UPDATE_SECONDS, [start + 1, target.step])
    print_status(
        f"From checkpoint {start} to step {target.step}, the updates took {cost['seconds']:.1f} s."
    )
    groups, replayed_count = [], 0
    for step in range(start + 1, target.step + 1):
        print_status(f"Replaying step {step}.")
        groups = read_batch(run, step)
        for update in read_recorded_updates(run, step):
            is_earlier = (step, update["update_index"]) < (target.step, target.update_index)
            if is_earlier and update["model"] == target.model:
                if checkpoint and not replayed_count:
                    serialization.restore_optimizer(checkpoint, learner)
                replay_update(update, groups, learner, config, processes)
                replayed_count += 1
    learner.optimizer.state.clear()
    if not groups:
        raise InputError(f"The batch of step {target.step} is missing. Replay an earlier step.")
    origin = f"checkpoint {start}" if checkpoint else "the initial model"
    origin += (
        f" and {replayed_count} replayed update{'s' if replayed_count > 1 else ''}"
        if replayed_count
        else ""
    )
    return RestoredUpdate(config, processes, learner, groups, target, origin)


def _build_learner(
    config: RunConfig, name: str, processes: DistributedContext, code: CodeLoader
) -> Learner:
    placement = (processes.device, processes.mesh)
    common_arguments = (processes, processes.gradient_checkpointing)
    if name == "critic":
        critic = build_critic(config, load_tokenizer(config), *placement)
        return Learner(name, critic, config.critic.optimizer, *common_arguments)
    custom_loss, policy_config = load_custom_loss(config, code), disable_reference(config)
    if config.critic.kind == "separate":
        policy_config = policy_config.model_copy(update={"critic": CriticSettings()})
    return Learner(
        name,
        build_networks(policy_config, *placement).policy,
        config.optimizer,
        *common_arguments,
        custom_loss,
    )


def disable_reference(config: RunConfig) -> RunConfig:
    """Return `config` without the reference model, whose log-probabilities are in the store."""
    return config.model_copy(update={"kl": config.kl.model_copy(update={"reference": False})})


def read_recorded_updates(run: Run, step: int) -> list[dict[str, Any]]:
    return run.rows(_UPDATES, [step])


def replay_update(
    update: dict[str, Any],
    groups: list[Group],
    learner: Learner,
    config: RunConfig,
    processes: DistributedContext,
) -> None:
    if update["applied"]:
        minibatch = select_rollouts(groups, update["rollout_ids"])
        accumulate_gradient(learner, minibatch, config, update["kl_coef"], processes)
        learner.apply_gradient(compute_total_norm(learner.compute_layer_norms()), update["lr"])


def _is_same_update(saved: ReplayableUpdate, target: ReplayableUpdate) -> bool:
    """Return whether `saved` is the update `target`, which a resume may have superseded."""
    norms = (saved.grad_norm, target.grad_norm)
    identities = [(s.step, s.model, s.update_index, s.rollout_ids) for s in (saved, target)]
    return identities[0] == identities[1] and (norms[0] == norms[1] or all(map(math.isnan, norms)))


def replay_updates_to_step(
    plan: LaunchSpec, processes: DistributedContext, directory: Path, code: CodeLoader
) -> LaunchSpec:
    """Replay the parent's updates; return `plan` with the resulting checkpoint in `directory`."""
    assert plan.parent and plan.replay_after_step is not None
    run, config = plan.parent, build_config(plan.parent.info().config)
    pinned_models = pin_models(config, plan.previous_launch)
    custom_loss = load_custom_loss(config, code)
    networks = build_networks(disable_reference(pinned_models), processes.device, processes.mesh)
    algorithm = Algorithm(config, networks, processes, custom_loss)
    state = TrainerState(kl_coef=config.kl.coef)
    if plan.checkpoint:
        state = serialization.restore_checkpoint(plan.checkpoint, algorithm, config)
    elif config.warmup.steps:
        raise InputError(f"The warmup checkpoint of {run.path} is missing. Fork without --exact.")
    learners = {learner.name: learner for learner in algorithm.learners}
    for step in range(plan.replay_after_step + 1, plan.start_step + 1):
        if processes.is_main:
            print(f"Replaying step {step} of {plan.start_step}.", flush=True)
        groups, updates = read_batch(run, step), read_recorded_updates(run, step)
        advance_data_state(state, groups)
        advantage_estimation.assign_scores(groups, config, state.scores)
        for update in updates:
            replay_update(update, groups, learners[update["model"]], config, processes)
            record_norm(
                state.recent_norms.setdefault(update["model"], []), update["grad_norm"], groups
            )
        state.step, state.empty_steps = step, 0 if updates else state.empty_steps + 1
        state.updates_done += sum(update["model"] == "policy" for update in updates)
        if updates:
            kept_rollouts = [r for group in groups for r in group.rollouts if r.kept]
            algorithm.adapt_kl(kept_rollouts, len(updates[0]["rollout_ids"]), state)
    serialization.save_checkpoint(directory / "checkpoint", algorithm, state, config, processes)
    processes.gather_items([None])
    return dataclasses.replace(plan, checkpoint=directory / "checkpoint", replay_after_step=None)
