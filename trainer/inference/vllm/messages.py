"""The messages between the trainer and an engine, in one process or as JSON."""

from typing import Annotated, Literal, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict, Field

from trainer.config.fields import Count, Natural, NonNegative

PROTOCOL_VERSION = 2


class EngineMessage(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants")


class EngineArgs(NamedTuple):
    """An engine's startup arguments, which are also the options of `serve-vllm`."""

    model: str
    revision: str | None
    tokenizer: str | None
    dtype: Literal["float32", "bfloat16"]
    tensor_parallel: int
    memory_fraction: float
    context_length: int | None
    eager: bool


class EngineDescription(EngineMessage):
    protocol_version: int = PROTOCOL_VERSION
    model: str
    dtype: Literal["float32", "bfloat16"]
    context_length: int
    parameters: dict[str, int]
    """Layers, width and vocabulary: enough to tell that a model cannot be the trainer's."""


class WeightsVersion(EngineMessage):
    """The run and the step whose weights an engine holds."""

    owner: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    version: Natural


class TokenizedPrompt(EngineMessage):
    token_ids: Annotated[list[Natural], Field(min_length=1)]
    max_tokens: Count
    seed: Natural


class CompletionJob(EngineMessage):
    owner: str
    prompts: list[TokenizedPrompt]
    temperature: NonNegative
    top_k: Natural
    top_p: Annotated[float, Field(gt=0, le=1)]
    min_tokens: Natural
    stop_token_ids: list[Natural]
    stop_texts: list[str]


class Completion(EngineMessage):
    token_ids: list[int]
    logp: list[float]
    stopped: bool
    seconds: float
    version: int


class VllmBackend(Protocol):
    """One engine. Any thread may call it."""

    name: str
    description: EngineDescription

    def generate(self, job: CompletionJob) -> list[Completion]: ...

    def close(self) -> None: ...
