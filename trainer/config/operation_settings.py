"""Operational settings: checkpoints, evaluation, monitoring, logging and parallelism."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.config.fields import ConfigSection, Count, NonNegative, Number, Positive, Text


class IntervalSettings(ConfigSection):
    every_steps: Count | None = None
    """Interval in steps."""
    every_epochs: Count | None = None
    """Interval in epochs."""
    every_seconds: Positive | None = None
    """Interval in seconds, checked at the end of each step."""


class CheckpointSettings(IntervalSettings):
    every_seconds: Positive | None = 900.0
    """Interval in seconds, checked at the end of each step."""
    thin_to: Annotated[Count, Field(ge=2)] | None = 20
    """Maximum checkpoint count. Old ones are thinned, except the first. Null keeps all."""
    keep: Count | None = None
    """Instead of thinning, keep this many recent checkpoints and those a fork or finding needs."""


class EvalSettings(IntervalSettings):
    before_training: bool = False
    """Evaluate at step 0."""
    at_start: bool = False
    """Evaluate where the run starts, which for a fork is its parent's checkpoint."""
    prompts: Count | None = None
    """Maximum number of validation prompts."""
    samples: Count = 1
    """Rollouts per validation prompt."""
    reward: Text | None = None
    """Reward function (`module:name`) for validation only, to detect reward hacking."""
    temperature: NonNegative | None = None
    """Sampling temperature for validation. 0 is greedy. Null uses `sampling.temperature`."""

    @property
    def enabled(self) -> bool:
        intervals = (self.every_steps, self.every_epochs, self.every_seconds)
        return self.before_training or self.at_start or any(intervals)


class GradientSettings(ConfigSection):
    spike_factor: Annotated[Number, Field(gt=1)] = 5.0
    """A spike exceeds this multiple of the median of the last 32 norms, or is not finite."""
    spike_budget_gb: NonNegative | None = None
    """Disk budget for the weights and batches of spikes. Null fits three; 0 saves none."""
    terms_every_steps: Count | None = 20
    """Log each loss term's gradient norm at this interval and at spikes, in one pass per term."""

    def compute_max_spikes(self, spike_bytes: int) -> int:
        """Return how many spikes of `spike_bytes` fit in the budget."""
        budget = self.spike_budget_gb
        return 3 if budget is None else int(budget * 1e9 // spike_bytes)


class GuardSettings(ConfigSection):
    on_warning: Literal["none", "alert", "stop"] = "alert"
    """Action on a warning finding. `stop` alerts and stops early at a checkpoint."""
    on_critical: Literal["none", "alert", "stop"] = "alert"
    """Action on a critical finding, in addition to `on_warning`."""
    every_seconds: Annotated[Positive, Field(le=1e6)] | None = 60.0
    """Interval in seconds for running the diagnosis in the background."""
    every_steps: Count | None = None
    """Interval in steps for also running the diagnosis synchronously."""
    skip_spikes: bool = False
    """Skip updates whose gradient norm is a spike. Non-finite gradients are always skipped."""
    thresholds: tuple[Text, ...] = ()
    """Overrides of diagnosis thresholds, such as `starvation.share=0.6`."""


class WandbSettings(ConfigSection):
    mode: Literal["disabled", "offline", "online"] = "disabled"
    """Mirror the `metrics` table to Weights & Biases."""
    project: Text = "rollscope"
    """W&B project."""
    entity: Text | None = None
    """W&B user or team."""
    name: Text | None = None
    """W&B run name. Null uses the run's."""


class ParallelSettings(ConfigSection):
    strategy: Literal["auto", "ddp", "fsdp"] = "auto"
    """Data parallelism. `auto` is FSDP if Accelerate selects it or DDP exceeds GPU memory."""
    device: Literal["auto", "cpu", "mps"] = "auto"
    """`auto` is a CUDA GPU if there is one, and else the CPU. `mps`, a Mac's GPU, is untested."""
    deterministic: bool = True
    """Use deterministic kernels on a GPU, so that a resume or a fork reproduces its run exactly."""


class FaultSettings(ConfigSection):
    score_padding_after_eos: bool = False
    """Fault injection: pad finished responses with EOS, and train on the padding."""
    frozen_sampler: bool = False
    """Fault injection: the sampler keeps its initial weights, with sync verification disabled."""
    skip_sync_at_step: Count | None = None
    """Fault injection: skip the vLLM weight sync at this step. Checksum verification detects it."""
    dead_reward: bool = False
    """Fault injection: from `faults.from_step` on, every reward is 0, with no error."""
    outlier_reward: Number | None = None
    """Fault injection: in step `faults.from_step`, the first rollout gets this reward."""
    loss_scale: Positive = 1.0
    """Fault injection: from `faults.from_step` on, the policy loss is multiplied by this."""
    from_step: Count = 1
    """The step at which `dead_reward`, `outlier_reward` and `loss_scale` take effect."""
