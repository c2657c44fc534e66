"""Settings of the update: advantages, KL penalty, loss and optimizers."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainer.config.fields import (
    ConfigSection,
    Count,
    Decay,
    Fraction,
    Limit,
    Natural,
    NonNegative,
    Number,
    Positive,
    Text,
)


class AdvantageSettings(ConfigSection):
    baseline: Literal["none", "group", "leave_one_out", "batch"] = "none"
    """Score baseline: `group` is GRPO, `leave_one_out` RLOO. Set automatically if needed."""
    std: Literal["none", "group", "batch"] = "none"
    """Sample std that divides each score, after the baseline."""
    std_eps: NonNegative = 1e-4
    """Added to that std."""
    gamma: Fraction = 1.0
    """Discount factor of GAE."""
    lam: Fraction = 1.0
    """Lambda of GAE. With gamma 1, lambda 1 and no critic, each token carries the whole score."""
    whiten: Literal["none", "batch", "minibatch", "group"] = "none"
    """Scope over which the trained tokens' advantages are normalized to mean 0 and variance 1."""
    whiten_std: Literal["sample", "population"] = "sample"
    """`sample` divides by sqrt(sample variance + 1e-8), `population` by its std + 1e-5."""


class KlSettings(ConfigSection):
    coef: NonNegative = 0.0
    """Coefficient of the KL penalty to the reference; the initial value if `kl.target` is set."""
    placement: Literal["reward", "score", "loss"] = "reward"
    """Apply the penalty to token rewards, to the score before the baseline, or as a loss term."""
    estimator: Literal["k1", "k2", "k3", "abs"] = "k1"
    """With d = logp - logp_ref: d, d^2/2, exp(-d) + d - 1, or |d|. Becomes k3 in the loss."""
    clamp: Positive | None = None
    """Maximum per-token k3. Defaults to 10 with k3, unless set to null."""
    ratio_weighted: bool = False
    """Multiply the KL loss by the importance ratio, like TRL's `use_bias_correction_kl`."""
    target: Positive | None = None
    """Adaptive KL target, as summed k1 per response. Null fixes the coefficient."""
    horizon: Positive = 10_000.0
    """Rollouts over which the controller changes the coefficient by up to 20%."""
    adapt_every: Literal["step", "epoch"] = "step"
    """Adapt once per step by the batch size, or once per PPO epoch by the minibatch size."""
    reference: bool = True
    """Keep a reference model and record its log-probabilities. Needed unless `kl.coef` is 0."""

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if self.coef and not self.reference:
            raise ValueError("kl.coef above 0 needs kl.reference=true")
        return self


class LossSettings(ConfigSection):
    kind: Literal["ppo", "gspo", "cispo", "sapo"] = "ppo"
    """Policy loss. `gspo` clips sequence ratios, `cispo` caps weights, `sapo` gates softly."""
    function: Text | None = None
    """Custom policy loss as `module:name`, which replaces `loss.kind`."""
    cispo_cap: Limit = 5.0
    """CISPO's maximum importance weight."""
    sapo_temperatures: tuple[Positive, Positive] = (1.0, 1.05)
    """Temperatures of SAPO's gate, for positive and for negative advantages."""
    mask_truncated: bool = False
    """Mask the loss of responses that hit the length limit. They still count in the baseline."""
    clip: Limit = 0.2
    """The ratio is clipped below at 1 - clip, and above at 1 + `clip_high`."""
    clip_high: Limit | None = None
    """Upper clip range. Null uses `loss.clip`."""
    dual_clip: Annotated[Number, Field(gt=1)] | None = None
    """Caps the loss of a token with negative advantage A at -A x dual_clip."""
    value_clip: Limit = 0.2
    """Clip range of the value function around its old value. `inf` disables it."""
    value_coef: NonNegative = 1.0
    """Coefficient of the value loss, if the value head shares the policy's optimizer."""
    entropy_coef: NonNegative = 0.0
    """Coefficient of the entropy bonus."""
    aggregation: Literal["token_mean", "sequence_mean", "sequence_sum", "fixed_length"] = (
        "token_mean"
    )
    """Mean over tokens, or over rollouts of their mean, their sum, or their sum / max length."""
    old_logp: Literal["recomputed", "sampler"] = "recomputed"
    """Importance ratio denominator: the trainer's pre-step log-probabilities, or the sampler's."""
    behaviour_weight: Literal["none", "mask", "truncate"] = "none"
    """Importance sampling by old / sampler probability, masked or truncated (TIS). On if async."""
    behaviour_cap: Limit | None = None
    """Cap on the importance-sampling weight. Defaults to 2 with a correction, unless null."""
    temperature: Positive | None = None
    """Temperature of the trainer's log-probabilities. Null uses `sampling.temperature`."""

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if self.behaviour_weight != "none" and self.old_logp != "recomputed":
            raise ValueError("loss.behaviour_weight needs loss.old_logp=recomputed")
        if self.function and self.kind != "ppo":
            raise ValueError(f"loss.function replaces loss.kind={self.kind}; set one of the two")
        return self


class ScheduleSettings(ConfigSection):
    name: Literal["constant", "linear", "cosine"] = "constant"
    """Learning rate decay after the warmup."""
    unit: Literal["step", "update"] = "step"
    """Whether the schedule advances once a step or once an update."""
    warmup: Natural = 0
    """Length of the linear warmup, in `unit`s."""
    warmup_fraction: Fraction = 0.0
    """Warmup length as a fraction of `length`, rounded down, if `warmup` is 0."""
    warmup_from: Fraction = 0.0
    """Initial learning rate of the warmup, as a fraction of the peak."""
    length: Count | None = None
    """Length of the schedule in `unit`s, including the warmup. Null is the whole run."""
    final_ratio: NonNegative = 0.0
    """Final learning rate, as a fraction of the peak."""


class OptimizerSettings(ConfigSection):
    name: Literal["adam", "adamw", "rmsprop"] = "adamw"
    """The PyTorch optimizer."""
    lr: NonNegative = 1e-5
    """Peak learning rate."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """Adam's decay rates."""
    alpha: Decay = 0.99
    """RMSprop's decay rate."""
    eps: Positive = 1e-8
    """Added to the denominator."""
    weight_decay: NonNegative = 0.0
    """Weight decay: decoupled for `adamw`, an L2 term otherwise."""
    max_grad_norm: Limit | None = 1.0
    """Clip the gradient to this norm. Null turns clipping off."""
    schedule: ScheduleSettings = ScheduleSettings()

    @property
    def moment_count(self) -> int:
        """Moment tensors per weight. Optimizers with the same count can load each other's state."""
        return 1 if self.name == "rmsprop" else 2


class WarmupSettings(ConfigSection):
    steps: Natural = 0
    """Supervised updates on the task's demonstrations. The result is step 0 and the reference."""
    batch_size: Count = 16
    """Demonstrations per update."""
    lr: NonNegative = 1e-4
    """Peak learning rate. It rises over the first tenth of the updates, then falls to a tenth."""


class CriticSettings(ConfigSection):
    kind: Literal["none", "head", "separate"] = "none"
    """Source of value estimates: none, a value head on the policy, or a separate model."""
    head_init: Literal["random", "zero"] = "random"
    """Value head initialization. With `random`, initial values can dominate a small reward."""
    detach: bool = False
    """Keep the value head's gradient out of the policy's layers."""
    model: Text | None = None
    """Model of a separate critic, with the policy's tokenizer. Null uses `model.name`."""
    optimizer: OptimizerSettings = OptimizerSettings()
