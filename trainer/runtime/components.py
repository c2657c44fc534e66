"""Loading of a launch's task, data and models. Invalid input fails here, before any write."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from rollscope import InputError
from rollscope.records import Attempt
from rollscope_core.code_snapshot import WORKING_DIRECTORY
from trainer.checkpoints import serialization
from trainer.config import ConfigNote, RunConfig
from trainer.config.code_trust import sign_code
from trainer.inference.sampling import StopConditions, TransformersEngine
from trainer.inference.vllm.context_length import compute_required_context
from trainer.inference.vllm.sampler import VllmEngine
from trainer.launch_spec import LaunchSpec, make_paths_absolute
from trainer.models.factory import build_networks
from trainer.models.loader import get_context_length, get_hub_commit
from trainer.models.versions import get_model_versions, pin_models
from trainer.optimization.algorithm import Algorithm
from trainer.optimization.custom_loss import load_custom_loss
from trainer.reporting import environment
from trainer.retrieval import Retriever, get_shared_gpu_warning
from trainer.rollouts.collection import RolloutCollector
from trainer.rollouts.generation import RolloutGenerator
from trainer.rollouts.mixture import (
    DataSource,
    PromptOrder,
    compute_data_digest,
    list_training_rows,
    load_sources,
)
from trainer.rollouts.mixture_generator import MixtureGenerator
from trainer.rollouts.prompts import PromptRenderer, is_chat_enabled
from trainer.rollouts.stop_tokens import get_stop_token_ids
from trainer.runtime.processes import DistributedContext
from trainer.runtime.state import RandomStream, TrainerState, create_rng, seed_globals
from trainer.tasks.code_loader import CodeLoader, open_snapshots
from trainer.tasks.environment import Environment


class TrainerComponents:
    def __init__(
        self, plan: LaunchSpec, run_directory: Path, processes: DistributedContext, stack: ExitStack
    ) -> None:
        """`stack` closes the servers, connections and threads."""
        self._plan, self._processes = plan, processes
        config, device = make_paths_absolute(plan.config), processes.device
        if config.parallel.device == "mps" and device.type != "mps":
            raise InputError("Torch finds no MPS device on this machine. Set parallel.device=auto.")
        seed_globals(config.seed, RandomStream.INIT)
        self.notes = [
            ConfigNote("warning", text)
            for text in processes.gather_items(environment.get_busy_gpu_warnings(device))
        ]
        git_state = environment.get_git_state()
        pinned_models = pin_models(config, plan.previous_launch)
        code = CodeLoader(plan.code_directory)
        if plan.is_fork:  # This changes the current directory.
            name = WORKING_DIRECTORY + (f"-rank{processes.rank}" if processes.rank else "")
            code = stack.enter_context(open_snapshots(plan.code_snapshots, run_directory / name))
        self.notes += [ConfigNote("warning", text) for text in code.warnings]
        earlier_digest = plan.previous_launch.get("data_sha256")
        self.sources = load_sources(pinned_models, device, code, earlier_digest)
        self.training_rows = list_training_rows(self.sources)
        for source in self.sources:
            if task_environment := source.task.environment:
                stack.callback(task_environment.close)
                task_environment.prepare_rows(source.dataset.train)
        self.config = config = _resolve_total_steps(config, self.sources, plan)
        pinned_models = pinned_models.model_copy(update={"steps": config.steps})
        custom_loss = load_custom_loss(config, code)
        if processes.is_main and processes.memory_note:  # Before loading, which may not fit.
            print(processes.memory_note, flush=True)
        self._networks = build_networks(pinned_models, device, processes.mesh)
        self.algorithm = Algorithm(config, self._networks, processes, custom_loss)
        self.state = TrainerState(kl_coef=config.kl.coef)
        if plan.checkpoint:
            self.state = serialization.restore_checkpoint(plan.checkpoint, self.algorithm, config)
        launch = self._describe_launch(pinned_models)
        self.notes += [*_compare_launches(plan, launch), *self._collect_setup_notes()]
        self.generator = self._build_generator(pinned_models, stack)
        self.collector = RolloutCollector(config, self.sources, self.generator, processes)
        stack.callback(self.collector.close)
        environment_fields = (
            environment.get_library_versions(),
            environment.describe_hardware(device),
            git_state,
        )
        self.attempt = Attempt(plan.start_step, config.to_dict(), *environment_fields, launch)

    @property
    def epoch(self) -> int:
        """Epochs finished."""
        return self.state.groups_drawn // self.collector.order.epoch_size

    @property
    def checkpoint_bytes(self) -> int:
        """The size of one checkpoint, whose tensors are float32."""
        warmed_up = self.algorithm.get_policy_weights().values() if self.config.warmup.steps else ()
        return sum(4 * weight.numel() for weight in warmed_up) + sum(
            4 * weight.numel() * (1 + learner.settings.moment_count)
            for learner in self.algorithm.learners
            for weight in learner.weights.values()
        )

    @property
    def spike_bytes(self) -> int:
        """A spike keeps the weights of one model."""
        sizes = (learner.weights.values() for learner in self.algorithm.learners)
        return max(sum(4 * weight.numel() for weight in weights) for weights in sizes)

    def _build_generator(self, config: RunConfig, stack: ExitStack) -> MixtureGenerator:
        policy, tokenizer = self.algorithm.policy, self._networks.tokenizer
        model_context = get_context_length(policy.network.model)
        renderers = [
            PromptRenderer(s.config, s.task, tokenizer, model_context) for s in self.sources
        ]
        # This also fails early on a bad chat template.
        prompt_lengths = [
            max(
                len(renderer.render_prompt(row, create_rng(0, RandomStream.PROMPT)).token_ids)
                for row in (*source.dataset.train[:1], *source.dataset.validation[:1])
            )
            for source, renderer in zip(self.sources, renderers, strict=True)
        ]
        stop_ids = get_stop_token_ids(tokenizer, policy.network.model, config.sampling.stop_tokens)
        stop_texts = dict.fromkeys(e.stop_text for e in self._environments if e.stop_text)
        stops = StopConditions(stop_ids, (*stop_texts, *config.sampling.stop_strings))
        if config.sampling.backend == "vllm":
            context = renderers[0].context
            if not (self._environments or config.vllm.context_length):
                required_contexts = (
                    compute_required_context(
                        source.config,
                        chain(source.dataset.train, source.dataset.validation),
                        length,
                    )
                    for source, length in zip(self.sources, prompt_lengths, strict=True)
                )
                context = min(context, max(required_contexts))
            engine = VllmEngine(config, policy, stops, context, self._processes, stack)
        else:
            engine = TransformersEngine(config, policy, tokenizer, stops)
        stack.callback(engine.close)
        rank = self._processes.rank
        return MixtureGenerator(
            {
                s.name: RolloutGenerator(s.config, engine, renderer, tokenizer, stops, s.task, rank)
                for s, renderer in zip(self.sources, renderers, strict=True)
            }
        )

    @property
    def _environments(self) -> list[Environment]:
        return [source.task.environment for source in self.sources if source.task.environment]

    @property
    def _retriever(self) -> Retriever | None:
        return next((e.retriever for e in self._environments if e.retriever), None)

    def _describe_launch(self, config: RunConfig) -> dict[str, Any]:
        processes = self._processes
        directory = str(self._plan.code_directory) if config.named_code else None
        snapshot_ids = {key: snapshot.id for key, snapshot in self._plan.code_snapshots.items()}
        return {
            "processes": processes.count,
            "strategy": "fsdp" if processes.sharded else "ddp" if processes.count > 1 else "single",
            "shortcuts": asdict(self._networks.policy.capabilities),
            "environment": processes.launch_variables,
            "model_commit": get_hub_commit(config.model.name, config.model.revision),
            "model_versions": get_model_versions(self.config, config),
            "deterministic": self._is_deterministic(),
            "data_sha256": compute_data_digest(self.sources),
            "conversational": any(
                source.dataset.train[0].is_conversational
                or is_chat_enabled(source.config, source.task)
                for source in self.sources
            ),
            "prompts": len(self.training_rows),
            "held_out_prompts": sum(len(source.dataset.validation) for source in self.sources),
            "code_directory": directory,
            "code_snapshots": snapshot_ids,
            "code_changes": self._plan.code_changes,
            "code_signature": sign_code(config.to_dict(), directory, snapshot_ids),
            "retriever": self._retriever.fingerprint if self._retriever else None,
            "start": self.algorithm.compute_fingerprint()
            | {"groups_drawn": self.state.groups_drawn},
        }

    def _is_deterministic(self) -> bool:
        """Whether the same launch repeats this one bit for bit, given deterministic user code."""
        config, device = self.config, self._processes.device
        if config.sampling.backend == "vllm":  # Its results depend on how requests are batched.
            return False
        asynchronous = config.asynchronous
        if asynchronous.staleness_bound or (
            asynchronous.enabled and asynchronous.max_concurrent_rollouts
        ):
            return False
        networks = filter(None, (self._networks.policy, self._networks.critic))
        has_kernels = all(network.capabilities.deterministic_kernels for network in networks)
        return device.type == "cpu" or (
            device.type == "cuda" and config.parallel.deterministic and has_kernels
        )

    def _collect_setup_notes(self) -> Iterator[ConfigNote]:
        processes = self._processes
        for source in self.sources:
            prefix = f"mixture.{source.name}: " if source.name else ""
            for note in self._collect_dataset_notes(source):
                yield ConfigNote(note.kind, prefix + note.text)
        if not self._networks.policy.capabilities.cached_decoding:
            yield ConfigNote("note", "This architecture generates without a cache, which is slow.")
        devices = processes.gather_items([processes.device])
        if self._retriever and (text := get_shared_gpu_warning(self._retriever, devices)):
            yield ConfigNote("warning", text)

    def _collect_dataset_notes(self, source: DataSource) -> Iterator[ConfigNote]:
        config, dataset = source.config, source.dataset
        for location in dataset.footers:
            yield ConfigNote("note", f"{location}: the table's footer is ignored.")
        if count := dataset.dropped_count:
            limit = f"data.max_prompt_tokens={config.data.max_prompt_tokens}"
            yield ConfigNote("note", f"Prompts dropped for exceeding {limit}: {count:,}.")
        if config.eval.enabled and not dataset.validation:
            suggestion = "Set data.holdout or data.eval_path."
            yield ConfigNote(
                "warning", f"There is no validation set, so evaluation is skipped. {suggestion}"
            )
        if config.data.chat and not self._networks.tokenizer.chat_template:
            yield ConfigNote(
                "warning",
                "The tokenizer has no chat template, so prompts are passed as plain text.",
            )


def _resolve_total_steps(
    config: RunConfig, sources: list[DataSource], plan: LaunchSpec
) -> RunConfig:
    steps_per_epoch = PromptOrder(sources, config).steps_per_epoch
    total_steps = config.steps or (config.data.epochs or 1) * steps_per_epoch
    if total_steps < plan.start_step + (plan.resumed_run is None):
        raise InputError(f"The run ends at step {total_steps}. Set steps above {plan.start_step}.")
    targets = (row.fields.get("demonstration") or row.answer for row in list_training_rows(sources))
    if config.warmup.steps and None in targets:
        raise InputError(
            "The warmup trains on each prompt's answer, and some prompts have none. Add "
            "them, or set warmup.steps=0."
        )
    return config.model_copy(update={"steps": total_steps})


def _compare_launches(plan: LaunchSpec, launch: dict[str, Any]) -> Iterator[ConfigNote]:
    if not (earlier_launch := plan.previous_launch):
        return
    if earlier_launch.get("data_sha256") != launch["data_sha256"]:
        if plan.resumed_run:
            raise InputError(
                "The prompts have changed since the run started. Restore them, point "
                "data.path to the original, or use --fork with data.path to continue with "
                "the new ones."
            )
        if not any(key.startswith(("data.", "task.", "mixture.")) for key in plan.overridden_keys):
            raise InputError(
                "The prompts have changed since the parent was trained, so this fork would not "
                "be its continuation. Restore them, or give data.path to use the new ones."
            )
        yield ConfigNote("warning", "The prompts differ from the parent's.")
    if (old := earlier_launch.get("retriever")) not in (None, launch["retriever"]):
        yield ConfigNote(
            "warning", f"The retriever has changed, from {old} to {launch['retriever']}."
        )
