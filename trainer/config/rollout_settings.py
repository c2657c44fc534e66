"""Settings of the model, the data and rollout generation."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from trainer.config.fields import (
    ConfigSection,
    Count,
    Fraction,
    Limit,
    Natural,
    NonNegative,
    Number,
    Positive,
    Text,
)

Url = Annotated[str, Field(pattern=r"^https?://[^\s/@]+(/\S*)?$")]
DEFAULT_ENCODER = "intfloat/e5-small-v2"
MAX_TOP_K = 1000
DEVICE_PATTERN = r"^(cpu|cuda(:\d{1,3})?)$"


class LoraSettings(ConfigSection):
    rank: Natural = 0
    """LoRA rank. 0 turns LoRA off; otherwise only the adapters train."""
    alpha: Positive = 16.0
    """Adapters are scaled by alpha / rank."""
    targets: tuple[Text, ...] = ("all-linear",)
    """Names of the modules that get adapters, or `all-linear`."""


class ModelSettings(ConfigSection):
    name: Text = "EleutherAI/pythia-14m"
    """Causal LM or LoRA adapter (hub name or directory), or `pocket`, the tiny test model."""
    revision: Text | None = None
    """Branch, tag or commit on the hub."""
    tokenizer: Text | None = None
    """Tokenizer name or directory. Null uses the model's."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Precision of the forward pass. Trainable weights are always stored in float32."""
    train_layers: Natural | None = None
    """Train only this many top layers. Null trains the whole model."""
    train_also: tuple[Literal["final_norm", "head", "positions", "embeddings"], ...] = (
        "final_norm",
    )
    """Modules to train in addition to `train_layers`. A tied head counts as `embeddings`."""
    gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass. Null enables it if GPU memory requires it."""
    lora: LoraSettings = LoraSettings()


class TaskSettings(ConfigSection):
    name: Text | None = "sentiment"
    """`sentiment`, `math`, `search`, or your own task or environment as `module:name`."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the task."""
    tools: tuple[Text, ...] = ()
    """Functions that the model may call, each as `module:name`."""
    max_turns: Count = 8
    """Maximum turns with tools or a custom environment. Search uses `search.max_turns`."""
    max_observation_chars: Count = 4000
    """Tool results and observations are truncated to this many characters."""
    concurrency: Count = 64
    """Maximum concurrent calls of `async def` tools or environment methods per batch."""
    timeout_seconds: Positive = 120.0
    """Timeout of a call to a tool or environment method, after which it counts as failed."""


class DataSettings(ConfigSection):
    path: Text | None = None
    """A text, CSV, JSONL or Parquet file, or a hub dataset. Null uses the task's own prompts."""
    subset: Text | None = None
    """Configuration name of a hub dataset."""
    split: Text = "train"
    """Split of a hub dataset."""
    eval_path: Text | None = None
    """File or hub dataset of validation prompts. Null splits them from `data.path`."""
    eval_split: Text = "test"
    """Split of `data.eval_path`, where that is a hub dataset."""
    holdout: Natural = 0
    """Rows split off for validation, at most a fifth. The split does not depend on the seed."""
    prompt_field: Text | None = None
    """Column of the prompt. Null looks for `prompt`, `question`, `text` and the like."""
    answer_field: Text | None = None
    """Column of the reference answer. Null looks for `answer`, `solution` and the like."""
    slice_by: Text | None = None
    """Column of the slice. Null uses the name in `mixture`, or a column such as `data_source`."""
    template: Text = "{prompt}"
    """Prompt template, in which `{prompt}` is replaced by the prompt."""
    chat: bool = False
    """Pass each prompt through the tokenizer's chat template, where it has one."""
    system_prompt: str | None = None
    """System message for `data.chat`."""
    response_prefix: str = ""
    """Text prefilled in every response. It is part of the prompt, and not trained on."""
    max_prompt_tokens: Count | None = None
    """Maximum prompt length in tokens, before the chat template is applied."""
    long_prompts: Literal["truncate", "drop"] = "truncate"
    """What happens to a prompt that exceeds `max_prompt_tokens`."""
    min_prompt_tokens: Count | None = None
    """If set, each prompt is truncated to a random length between this and `max_prompt_tokens`."""
    truncation_side: Literal["left", "right"] = "right"
    """The side from which a long prompt is truncated."""
    shuffle: bool = True
    """Shuffle the prompts in each epoch."""
    epochs: Count | None = None
    """Epochs over the prompts. Sets the run's length if `steps` is null."""

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if "{prompt}" not in self.template:
            raise ValueError("data.template must contain {prompt}")
        if self.min_prompt_tokens and self.min_prompt_tokens > (self.max_prompt_tokens or 0):
            raise ValueError(
                f"data.min_prompt_tokens ({self.min_prompt_tokens}) needs a "
                f"data.max_prompt_tokens at least as large (it is {self.max_prompt_tokens})"
            )
        return self


class BatchSettings(ConfigSection):
    groups: Count = 32
    """Prompts per step, over all processes."""
    group_size: Count = 1
    """Rollouts per prompt."""
    minibatch_size: Count | None = None
    """Rollouts per update. Null splits the batch into `batch.minibatches` minibatches."""
    minibatches: Count = 1
    """Minibatches per PPO epoch, if `minibatch_size` is null."""
    epochs: Count = 1
    """PPO epochs: passes over each batch."""
    shuffle: bool = True
    """Shuffle the rollouts into new minibatches in each PPO epoch."""
    micro_tokens: Count = 2048
    """Tokens per micro-batch. Bounds memory and does not change the gradient."""


class SamplingSettings(ConfigSection):
    backend: Literal["transformers", "vllm"] = "transformers"
    """Inference engine that generates rollouts."""
    temperature: Positive = 1.0
    """Divides the logits before sampling."""
    top_k: Natural = 0
    """Top-k sampling. 0 disables it."""
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    """Top-p (nucleus) sampling. 1 disables it."""
    min_new_tokens: Natural = 0
    """Minimum response length in tokens. Stop tokens are suppressed until then."""
    no_repeat_ngram_size: Natural = 0
    """Ban repeated n-grams of this size, including those of the prompt. 0 disables it."""
    max_new_tokens: Count = 16
    """Maximum tokens per response, or per turn in a multi-turn episode."""
    random_limit_from: Count | None = None
    """If set, each group's length limit is drawn between this and `max_new_tokens`."""
    max_total_tokens: Count | None = None
    """Maximum tokens of prompt plus response. Null uses the model's context length."""
    stop_tokens: tuple[Text, ...] = ()
    """Tokens that end a response, in addition to the model's end-of-sequence tokens."""
    stop_strings: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Strings that end a response. The token that completes one is kept."""
    batch_size: Count = 256
    """Rollouts that transformers generates at once in each process. Bounds memory."""

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        for key in ("min_new_tokens", "random_limit_from"):
            if (getattr(self, key) or 0) > self.max_new_tokens:
                raise ValueError(
                    f"sampling.{key} ({getattr(self, key)}) exceeds sampling.max_new_tokens "
                    f"({self.max_new_tokens}); lower the first or raise the second"
                )
        if self.no_repeat_ngram_size and self.backend == "vllm":
            raise ValueError("vLLM cannot ban n-grams; set sampling.no_repeat_ngram_size=0")
        return self


class RewardSettings(ConfigSection):
    function: Text | None = None
    """Custom reward function as `module:name`, which replaces the task's."""
    concurrency: Count = 16
    """Calls of an `async def` reward that may run at once, in each process."""
    timeout_seconds: Positive = 120.0
    """Timeout of an `async def` reward call, after which its rollout is dropped."""
    model: Text = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    """Classifier of the sentiment task."""
    label: Text = "positive"
    """The classifier's label to reward."""
    output: Literal["logit", "probability", "label"] = "logit"
    """The reward is the label's logit, its probability, or 1 if it is the likeliest and else 0."""
    overlong_tokens: Count | None = None
    """DAPO's soft overlong penalty ramps up over this many tokens before `max_new_tokens`."""
    overlong_penalty: NonNegative = 1.0
    """Overlong penalty at `max_new_tokens`, applied before `bias` and `scale`."""
    bias: Number = 0.0
    """Score = clip((reward + bias) x scale), then normalized."""
    scale: Number = 1.0
    """Multiplies the reward after `bias`."""
    clip: Limit | None = None
    """Maximum absolute score, after `bias` and `scale`."""
    normalize: Literal["none", "running", "reference"] = "none"
    """Divide scores by the std of all scores so far, or by `reference_std`."""
    reference_std: Positive | None = None
    """Divisor for `normalize=reference`. Null takes the first batch's std."""
    truncated_score: Number | None = None
    """If set, replaces the score of a response that hit the length limit, after the baseline."""


class FilterSettings(ConfigSection):
    strategy: Literal["none", "zero_variance", "top_k", "top_p", "top_k_abs", "min_p"] = "none"
    """`zero_variance` is dynamic sampling (DAPO); the others rank groups by reward std."""
    value: Positive = 1.0
    """Fraction of groups (`top_k`), total std (`top_p`) or maximum std (`min_p`); or a count."""
    include_zero: bool = True
    """Include zero-variance groups in the ranking."""
    top_p_mode: Literal["linear", "softmax"] = "linear"
    """Whether `top_p` adds up the stds themselves or their softmax."""
    top_p_slack: NonNegative = 0.01
    """Subtracted from the total that linear `top_p` must reach."""
    loss_scaling: Literal["none", "linear", "sqrt"] = "none"
    """Multiply advantages by the fraction of groups kept, or by its square root."""
    max_rounds: Count = 8
    """Maximum sampling rounds per step for dynamic sampling."""
    on_exhausted: Literal["train", "stop"] = "train"
    """Action after `max_rounds`: train on the smaller batch, or stop at a checkpoint."""
    retire_after: Count | None = None
    """Stop sampling a prompt after this many consecutive groups with only the maximum reward."""
    max_empty_steps: Count = 5
    """Stop at a checkpoint after this many consecutive steps with an empty batch."""

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if self.strategy in ("top_k", "top_p", "min_p") and self.value > 1:
            raise ValueError(
                f"filter.value is a fraction for {self.strategy}, so at most 1, not "
                f"{self.value:g}; to keep a number of groups, set "
                "filter.strategy=top_k_abs"
            )
        if self.strategy == "top_k_abs" and self.value != int(self.value):
            raise ValueError("filter.value is a whole number of groups for top_k_abs")
        return self


class VllmSettings(ConfigSection):
    servers: Natural = 0
    """Number of vLLM servers to launch on dedicated GPUs. 0 colocates vLLM with the trainer."""
    urls: tuple[Url, ...] = ()
    """Servers that are already running, from `rollscope serve-vllm`. Replaces `servers`."""
    gpus: tuple[Natural, ...] = ()
    """Visible GPUs for the started servers, in order. Empty takes those after the trainer's."""
    tensor_parallel: Count = 1
    """Tensor parallel size of each engine."""
    memory_fraction: Annotated[Number, Field(gt=0, le=1)] | None = None
    """GPU memory fraction of an engine. Null is 0.85 in a server, else estimated, at least 0.3."""
    context_length: Count | None = None
    """Maximum tokens of prompt plus response. Null derives it from the prompts and limits."""
    eager: bool = False
    """Skip compilation and CUDA graphs: quicker to start, slower to generate. Always on a CPU."""
    verify_sync: bool = True
    """Compare checksums of the engine's weights with the trainer's after each sync."""
    timeout_seconds: Positive = 1800.0
    """Timeout for a server's startup, and for each request."""
    retries: Natural = 3
    """Retries of a failed request, before the run stops at a checkpoint."""

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        required_gpus = self.servers * self.tensor_parallel
        if self.gpus and not self.urls and len(set(self.gpus)) != required_gpus:
            raise ValueError(
                "vllm.gpus must list vllm.servers x vllm.tensor_parallel = "
                f"{required_gpus} different GPUs"
            )
        return self


class AsynchronousSettings(ConfigSection):
    enabled: bool = False
    """Generate the next batches while this one trains."""
    max_staleness: Natural = 1
    """Maximum off-policy lag, in steps, between a rollout's weights and those that train on it."""
    max_concurrent_rollouts: Count | None = None
    """Maximum concurrent rollouts, rounded to whole groups and at least one group per process."""

    @property
    def staleness_bound(self) -> int:
        return self.max_staleness if self.enabled else 0


class SearchSettings(ConfigSection):
    max_turns: Count = 5
    """Maximum turns. `sampling.max_new_tokens` limits each turn, `max_total_tokens` the episode."""
    max_actions_per_turn: Count = 1
    """Maximum actions per turn. Further ones are ignored."""
    action_separator: Text = "||"
    """Separator between the actions of a turn."""
    think: bool = True
    """Start each turn with reasoning in `<think>` tags."""
    format_penalty: NonNegative = 0.1
    """Penalty for each turn without a valid action."""
    f1_threshold: Fraction = 0.3
    """An inexact answer's reward is its F1 if that is at least this, and otherwise 0."""
    max_passage_chars: Count = 800
    """Each passage is truncated to this many characters."""
    max_observation_chars: Count = 4000
    """A query's concatenated passages are truncated to this many characters."""
    hasty_demonstrations: Fraction = 0.0
    """Fraction of warmup episodes that skip their last search, which RL must then unlearn."""
    passages: Literal["retrieved", "shuffled"] = "retrieved"
    """`shuffled` is a control: each query gets the passages of a random question."""


class RetrievalSettings(ConfigSection):
    url: Text | None = None
    """URL of a Rollscope, Search-R1 or RAGEN retrieval server. Overrides index and corpus."""
    protocol: Literal["auto", "search-r1", "ragen"] = "auto"
    """The server's HTTP protocol."""
    index: Text | None = None
    """A directory from `rollscope index`, or a FAISS file with `retrieval.corpus`. No server."""
    corpus: Text | None = None
    """A file of passages. With no index, it is embedded at start-up and cached."""
    encoder: Text = DEFAULT_ENCODER
    """A sentence-transformers model. A directory from `rollscope index` records its encoder."""
    top_k: Annotated[Count, Field(le=MAX_TOP_K)] = 3
    """Passages per query."""
    device: Annotated[str, Field(pattern=DEVICE_PATTERN)] = "cpu"
    """Where the encoder runs when there is no server: `cpu`, `cuda` or `cuda:N`."""
    timeout_seconds: Annotated[Positive, Field(le=86_400)] = 30.0
    """Timeout of each request to the server."""
    retries: Annotated[Natural, Field(le=100)] = 3
    """Retries of a failed request, with exponential backoff from 0.25 s to 8 s."""
