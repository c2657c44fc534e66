"""The config of a run. Each field's docstring is its help in forms and in the reference."""

import json
import math
from typing import Any, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from trainer.config.fields import ConfigSection, Count, Natural
from trainer.config.mixture_settings import DatasetName, MixtureEntry
from trainer.config.operation_settings import (
    CheckpointSettings,
    EvalSettings,
    FaultSettings,
    GradientSettings,
    GuardSettings,
    ParallelSettings,
    WandbSettings,
)
from trainer.config.rollout_settings import (
    AsynchronousSettings,
    BatchSettings,
    DataSettings,
    FilterSettings,
    ModelSettings,
    RetrievalSettings,
    RewardSettings,
    SamplingSettings,
    SearchSettings,
    TaskSettings,
    VllmSettings,
)
from trainer.config.update_settings import (
    AdvantageSettings,
    CriticSettings,
    KlSettings,
    LossSettings,
    OptimizerSettings,
    WarmupSettings,
)

CONFIG_VERSION = 2


class RunConfig(ConfigSection):
    config_version: Count = CONFIG_VERSION
    """Version of this format."""
    seed: Natural = 0
    """All randomness derives from the seed, the step and the rollout."""
    steps: Count | None = 100
    """Total steps, also in a fork. Null takes the length from `data.epochs`."""
    model: ModelSettings = ModelSettings()
    task: TaskSettings = TaskSettings()
    data: DataSettings = DataSettings()
    mixture: dict[DatasetName, MixtureEntry] = Field(default_factory=dict)
    """Datasets by name, each with a weight and its own `task`, `data` and `reward` settings."""
    retrieval: RetrievalSettings = RetrievalSettings()
    batch: BatchSettings = BatchSettings()
    sampling: SamplingSettings = SamplingSettings()
    vllm: VllmSettings = VllmSettings()
    asynchronous: AsynchronousSettings = AsynchronousSettings()
    search: SearchSettings = SearchSettings()
    reward: RewardSettings = RewardSettings()
    filter: FilterSettings = FilterSettings()
    advantage: AdvantageSettings = AdvantageSettings()
    kl: KlSettings = KlSettings()
    loss: LossSettings = LossSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    critic: CriticSettings = CriticSettings()
    warmup: WarmupSettings = WarmupSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    gradients: GradientSettings = GradientSettings()
    guards: GuardSettings = GuardSettings()
    wandb: WandbSettings = WandbSettings()
    parallel: ParallelSettings = ParallelSettings()
    faults: FaultSettings = FaultSettings()

    def to_dict(self) -> dict[str, Any]:
        """Nested, strict JSON values: infinity is the string "Infinity"."""
        return json.loads(self.model_dump_json())

    @property
    def total_steps(self) -> int:
        """The step count, available once the trainer has loaded the data and set `steps`."""
        assert self.steps
        return self.steps

    @property
    def trainer_temperature(self) -> float:
        return self.loss.temperature or self.sampling.temperature

    @property
    def dataset_configs(self) -> "dict[str | None, RunConfig]":
        """The config of each dataset in `mixture`, by name. Without a mixture, this one."""
        if not self.mixture:
            return {None: self}
        settings, configs = self.to_dict(), {}
        for name, entry in sorted(self.mixture.items()):
            try:
                configs[name] = RunConfig.model_validate(entry.apply_to(settings))
            except ValidationError as error:
                problem = error.errors()[0]
                key = ".".join(["mixture", name, *map(str, problem["loc"])])
                raise ValueError(f"{key}: {problem['msg'].removeprefix('Value error, ')}") from None
        return configs

    def get_dataset_key(self, name: str | None, key: str) -> str:
        """Return the key that sets `key` for the dataset `name`."""
        return f"mixture.{name}.{key}" if name and self.mixture[name].overrides(key) else key

    @property
    def uses_classifier(self) -> bool:
        """Whether `reward.model` scores any dataset."""
        configs = self.dataset_configs.values()
        return any(c.task.name == "sentiment" and not c.reward.function for c in configs)

    @property
    def uses_search(self) -> bool:
        return any(config.task.name == "search" for config in self.dataset_configs.values())

    @property
    def code_settings(self) -> dict[str, tuple[str, ...]]:
        """The settings that name the user's Python, each with its `module:name` values."""
        settings = {}
        for name, config in self.dataset_configs.items():
            task = config.task.name if ":" in (config.task.name or "") else None
            specs_by_key = {
                "reward.function": (config.reward.function,),
                "eval.reward": (config.eval.reward,),
                "loss.function": (config.loss.function,),
                "task.name": (task,),
                "task.tools": config.task.tools,
            }
            settings |= {self.get_dataset_key(name, k): specs for k, specs in specs_by_key.items()}
        return {key: tuple(filter(None, specs)) for key, specs in settings.items() if any(specs)}

    @property
    def named_code(self) -> list[str]:
        """The user's Python that training with this config would import and run."""
        return list(dict.fromkeys(spec for specs in self.code_settings.values() for spec in specs))

    @field_validator("config_version")
    @classmethod
    def _validate_version(cls, version: int) -> int:
        if version > CONFIG_VERSION:
            raise ValueError(f"this release reads up to {CONFIG_VERSION}; upgrade Rollscope")
        return version

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if self.steps is None and self.data.epochs is None:
            raise ValueError("the run has no length; set steps or data.epochs")
        if self.filter.strategy == "zero_variance" and self.batch.group_size == 1:
            raise ValueError(
                "filter.strategy=zero_variance drops every group of one; "
                "set batch.group_size to 2 or more"
            )
        if self.model.lora.rank and self.model.train_layers == 0:
            raise ValueError("model.train_layers=0 leaves LoRA no layer; raise it or set it null")
        if self.filter.loss_scaling != "none" and self.advantage.whiten == "minibatch":
            raise ValueError(
                "advantage.whiten=minibatch would cancel filter.loss_scaling; "
                "set advantage.whiten=batch"
            )
        self._check_minibatch()
        for name, entry in self.mixture.items():
            if not (entry.task or entry.data or entry.reward):
                raise ValueError(
                    f"mixture.{name} sets no task, data or reward; set one, or correct the name "
                    f"(the datasets are {', '.join(self.mixture)})"
                )
        if (
            self.mixture
            and self.dataset_configs
            and not any(e.weight for e in self.mixture.values())
        ):
            raise ValueError("every weight in the mixture is 0; give a dataset a positive weight")
        return self

    def _check_minibatch(self) -> None:
        batch, filter_settings = self.batch, self.filter
        groups: float = batch.groups
        terms = f"{batch.groups} groups x {batch.group_size} rollouts"
        if filter_settings.strategy in ("top_k", "top_p"):
            groups *= filter_settings.value
            terms += f" x filter.value {filter_settings.value:g}"
        elif filter_settings.strategy == "top_k_abs" and filter_settings.value < batch.groups:
            groups = filter_settings.value
            terms = f"filter.value {filter_settings.value:g} groups x {batch.group_size} rollouts"
        rollouts = round(groups * batch.group_size, 6)
        if batch.minibatch_size and batch.minibatch_size > rollouts:
            raise ValueError(
                f"batch.minibatch_size ({batch.minibatch_size}) exceeds the batch: {terms} = "
                f"{rollouts:g}. Set batch.minibatch_size to {max(1, math.floor(rollouts))} or "
                "less, or enlarge the batch"
            )
