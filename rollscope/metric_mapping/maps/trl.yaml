# GRPO, also under Unsloth, and any other subclass of transformers' Trainer. Trackers add the prefix.
name: trl
prefixes: [train/]
marks: [completion_length, completions/*, rewards/**, frac_reward_zero_std, learning_rate, epoch, Training Loss, reward_std]
config_marks: [num_generations, logging_steps]
text_marks: ['\btrl\b', '\bunsloth']
# The four names that are left out are DPO's.
components: ['rewards ?/ ?(?!(?:chosen|rejected|margins|accuracies)$)([^/ ]+)(?: ?/ ?mean)?']
signals:
  reward: [reward]
  # Releases that log step_time take the std over the batch, and earlier ones within groups.
  reward_std: [{name: reward_std, when: step_time}]
  group_reward_std: [{name: reward_std, unless: step_time}]
  zero_advantage_fraction: [frac_reward_zero_std]
  eval_reward: [eval_reward, eval/reward]
  kl_token: [{name: kl, implies: {kl.estimator: k3, kl.placement: loss}}]
  sampler_gap_abs: [sampling/sampling_logp_difference/mean]
  importance_weight: [sampling/importance_sampling_ratio/mean]
  grad_norm: [grad_norm]
  entropy: [entropy, entropy/mean]
  response_length: [completions/mean_length, completion_length]
  response_length_max: [completions/max_length]
  truncated_fraction: [completions/clipped_ratio, response_clip_ratio]
  loss: [loss, Training Loss]
  clip_fraction: [clip_ratio/region_mean, clip_ratio]
  lr: [learning_rate]
  step_seconds: [step_time]
slice_pattern: (?!(.*_)?rewards(_|$))[^/]+  # Not a reward function, in an export without slashes.
slices:
  eval_reward: ['eval_{slice}_reward', 'eval/{slice}_reward']
settings:
  memory.micro_batch: per_device_train_batch_size
  memory.sampler_share: vllm_gpu_memory_utilization
  steps: max_steps
  batch.group_size: num_generations
  batch.epochs: num_iterations
  sampling.temperature: temperature
  sampling.top_k: top_k
  sampling.top_p: top_p
  sampling.max_new_tokens: max_completion_length
  optimizer.lr: learning_rate
  optimizer.max_grad_norm: max_grad_norm
  kl.coef: beta
  loss.clip: [{name: epsilon, also: epsilon_high, when_any: epsilon_high}, epsilon]
  loss.kind: importance_sampling_level
  loss.mask_truncated: mask_truncated_completions
  loss.behaviour_weight:
    name: vllm_importance_sampling_mode
    needs: {vllm_importance_sampling_correction: true}
values:
  loss.kind: {gspo: sequence, ppo: token}
  loss.behaviour_weight: {truncate: token_truncate, mask: token_mask}
