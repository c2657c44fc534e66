"""Signals: metrics with the same name and meaning for every trainer. `formulas` computes them."""

from typing import NamedTuple


class Signal(NamedTuple):
    title: str
    meaning: str


SIGNALS = {
    "reward": Signal("Reward", "Mean reward of the step's rollouts, before any filter."),
    "reward_std": Signal("Reward std", "Sample std of those rewards."),
    "reward_min": Signal("Min reward", "Lowest reward of the step's rollouts."),
    "reward_max": Signal("Max reward", "Highest reward of the step's rollouts."),
    "group_reward_std": Signal(
        "Within-group reward std", "Mean over groups of the std of their rewards."
    ),
    "advantage_max": Signal(
        "Max advantage",
        "Largest absolute advantage of a rollout. 0 if every group has zero variance.",
    ),
    "reward_kept": Signal(
        "Reward after filtering", "Mean reward of the rollouts that were trained on."
    ),
    "reward_error_fraction": Signal(
        "Reward error fraction",
        "Fraction of rollouts whose reward function raised or returned NaN or infinity.",
    ),
    "eval_reward": Signal("Validation reward", "Mean reward on the validation prompts."),
    "kl": Signal(
        "KL to the reference (k1)",
        "Batch mean of each response's summed k1, in nats. It stays negative only if tokens "
        "were not sampled from the policy.",
    ),
    "kl_stderr": Signal("KL standard error", "Standard error of `kl` over the batch's responses."),
    "kl_k2": Signal("KL to the reference (k2)", "As `kl`, with the k2 estimator."),
    "kl_k3": Signal("KL to the reference (k3)", "As `kl`, with k3, which cannot be negative."),
    "kl_token": Signal("KL per token", "Token mean of the KL to the reference, by any estimator."),
    "kl_warned": Signal(
        "KL in trainer warnings",
        "`kl` as quoted by a trainer that warns only while it is negative.",
    ),
    "kl_coef": Signal("KL coefficient", "Weight of the KL term in this step."),
    "sampler_gap": Signal(
        "Training-inference mismatch",
        "Batch mean of each response's summed logp_sampler - logp_old, in nats. Near 0 if "
        "the inference engine samples from the policy that is trained.",
    ),
    "sampler_gap_abs": Signal(
        "Mismatch per token",
        "Training-inference mismatch as the token mean of |logp_sampler - logp_old|, in nats. If "
        "both use the same policy, only rounding error remains.",
    ),
    "sampler_probability_gap": Signal(
        "Mismatch in probability",
        "Training-inference mismatch as the token mean of |p_sampler - p_old|. It never exceeds "
        "the log-probability difference.",
    ),
    "sampler_kl_token": Signal(
        "Mismatch KL",
        "Training-inference mismatch as the token mean of k3, an estimate of the KL from the "
        "sampler to the trainer. It includes the effect of staleness.",
    ),
    "sampler_probability_ratio": Signal(
        "Mismatch as a ratio",
        "Training-inference mismatch as the token mean of exp(|logp_sampler - logp_old|). 1 if "
        "they agree.",
    ),
    "staleness": Signal(
        "Staleness",
        "Largest number of steps by which the policy that sampled a trained rollout lagged "
        "the trainer's (off-policy lag).",
    ),
    "stale_groups": Signal(
        "Stale groups", "Number of groups that were discarded for exceeding the staleness limit."
    ),
    "expert_imbalance": Signal(
        "Expert load imbalance",
        "MaxVio of the worst MoE layer: its busiest expert's token count over the balanced count, "
        "minus 1. 0 if the load is balanced.",
    ),
    "router_confidence": Signal(
        "Router confidence",
        "Mean probability that the MoE router gave to a token's chosen experts.",
    ),
    "router_balance_loss": Signal(
        "Load-balancing loss",
        "The MoE router's auxiliary load-balancing loss, averaged over layers.",
    ),
    "passage_recall": Signal(
        "Passage recall", "Mean fraction of a question's gold passages that its rollout retrieved."
    ),
    "eval_passage_recall": Signal(
        "Validation passage recall", "Passage recall on the validation questions."
    ),
    "eval_exact_match": Signal(
        "Validation exact match", "Fraction of validation answers that match the reference."
    ),
    "importance_weight": Signal(
        "Importance-sampling weight",
        "Mean importance-sampling weight that corrects the training-inference mismatch.",
    ),
    "effective_sample_fraction": Signal(
        "Effective sample size",
        "Effective sample size of the importance-sampling weights, as a fraction of their count.",
    ),
    "capped_fraction": Signal(
        "Truncated importance weights",
        "Fraction of tokens whose importance-sampling weight exceeded its cap (TIS).",
    ),
    "masked_fraction": Signal(
        "Masked tokens",
        "Fraction of trained tokens that an importance-sampling correction gave weight 0.",
    ),
    "grad_norm": Signal(
        "Gradient norm", "The policy's largest gradient norm in the step, before clipping."
    ),
    "critic_grad_norm": Signal(
        "Critic gradient norm", "The largest gradient norm of a separate critic, before clipping."
    ),
    "entropy": Signal("Entropy", "Token mean of the policy's entropy, in nats."),
    "response_length": Signal("Response length", "Mean generated tokens per rollout."),
    "response_length_max": Signal(
        "Max response length", "Generated tokens of the step's longest response."
    ),
    "truncated_fraction": Signal(
        "Truncated fraction", "Fraction of rollouts that reached the length limit."
    ),
    "zero_advantage_fraction": Signal(
        "Zero-variance groups",
        "Fraction of groups whose rewards are all equal, and so have zero advantage, before "
        "any filter. NULL for groups of one.",
    ),
    "solved_fraction": Signal(
        "Solved groups", "Fraction of groups in which every rollout is correct."
    ),
    "flat_groups": Signal(
        "Zero-variance group count",
        "Number of zero-variance groups, for trainers that log only the count.",
    ),
    "dropped_groups": Signal("Dropped groups", "Number of groups that dynamic sampling dropped."),
    "dropped_solved_groups": Signal(
        "Dropped solved groups",
        "Number of dropped groups in which every rollout had the maximum reward.",
    ),
    "kept_fraction": Signal(
        "Kept group fraction", "Fraction of the generated groups that were trained on."
    ),
    "refill_rounds": Signal(
        "Sampling rounds", "Batches of prompts that dynamic sampling generated in the step."
    ),
    "turns": Signal("Turns", "Mean turns per rollout."),
    "tool_calls": Signal("Tool calls", "Mean tool calls per rollout."),
    "tool_error_fraction": Signal("Failed tool calls", "Fraction of tool calls that failed."),
    "timeout_fraction": Signal(
        "Timeouts", "Fraction of rollouts that timed out, or had a tool call that did."
    ),
    "turn_limit_fraction": Signal(
        "Turn limit reached", "Fraction of rollouts that ended at the turn limit."
    ),
    "infrastructure_failure_fraction": Signal(
        "Infrastructure failures",
        "Fraction of rollouts with a timeout, or with an error of a tool, the grader or the "
        "server. Their rewards do not measure the policy.",
    ),
    "batch_fraction": Signal("Batch fraction", "A slice's fraction of the step's rollouts."),
    "token_fraction": Signal("Token fraction", "A slice's fraction of the generated tokens."),
    "time_fraction": Signal(
        "Time fraction", "A slice's fraction of the time spent on generation, tools and reward."
    ),
    "reward_count": Signal("Rewarded rollouts", "A slice's rollouts that have a finite reward."),
    "eval_reward_stderr": Signal(
        "Validation standard error", "Standard error of a slice's `eval_reward` over its prompts."
    ),
    "eval_reward_count": Signal(
        "Validation rollouts", "A slice's validation rollouts that have a finite reward."
    ),
    "loss": Signal("Loss", "The policy's total loss, averaged over the step's updates."),
    "policy_loss": Signal("Policy loss", "Clipped policy loss. Near 0 is normal for GRPO."),
    "value_loss": Signal("Value loss", "Clipped value loss, unweighted."),
    "clip_fraction": Signal(
        "Clip fraction",
        "Fraction of tokens whose policy loss was clipped. 0 with one update per batch.",
    ),
    "approx_kl_old": Signal("KL to the old policy", "Token mean of k2, over the step's updates."),
    "kl_old": Signal("KL to the old policy (k1)", "Token mean of k1. It can be slightly negative."),
    "ratio_max": Signal(
        "Max probability ratio",
        "Largest ratio of a token's probability under the current and the old policy.",
    ),
    "lr": Signal("Learning rate", "The policy's learning rate in the step's last update."),
    "step_seconds": Signal("Step time", "Wall seconds, without evaluation and checkpoints."),
    "rollout_seconds": Signal(
        "Rollout time",
        "Wall seconds to generate and reward rollouts, dropped ones included, or to wait for them.",
    ),
    "sync_seconds": Signal(
        "Weight sync time", "Wall seconds to send the new weights to the inference engine."
    ),
    "peak_memory_bytes": Signal("Peak memory", "Largest resident memory of any process so far."),
    "host_memory_bytes": Signal("Host memory", "Memory in use on the trainer's machine."),
    "peak_gpu_memory_bytes": Signal(
        "Peak GPU memory", "Largest memory allocated on any GPU in the step."
    ),
}


_UNITS = {
    **dict.fromkeys(("kl", "kl_stderr", "kl_k2", "kl_k3", "kl_warned"), "nats per response"),
    "sampler_gap": "nats per response",
    **dict.fromkeys(("kl_token", "kl_old", "approx_kl_old"), "nats per token"),
    **dict.fromkeys(("entropy", "sampler_gap_abs", "sampler_kl_token"), "nats per token"),
    **dict.fromkeys(("response_length", "response_length_max"), "tokens"),
    **dict.fromkeys(("flat_groups", "dropped_groups", "dropped_solved_groups"), "groups"),
    "stale_groups": "groups",
    "staleness": "steps",
}


def get_unit(name: str) -> str | None:
    """Return the unit of signal `name`, or None if it is dimensionless."""
    suffix = name.rpartition("_")[2]
    return suffix if suffix in ("seconds", "bytes", "fraction") else _UNITS.get(name)


def is_signal(name: str) -> bool:
    return name in SIGNALS or name.startswith(("reward/", "tool/"))
