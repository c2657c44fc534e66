name: nemo-rl
prefixes: [train/]
marks: [Generation KL Error, Mean Generation Length, Total step time, gen_kl_error, token_mult_prob_error, mean_gen_tokens_per_sample, timing/train/*]
config_marks: [grpo.num_prompts_per_step, loss_fn.*]
text_marks: ['\bnemo_rl\b']
conditions:
  other_kl_estimator:
    config: [{loss_fn.reference_policy_kl_type: k1}, {loss_fn.reference_policy_kl_type: k2}]
  truncates_weights: {config: [{loss_fn.truncated_importance_sampling_type: tis}]}
  masks_weights: {config: [{loss_fn.truncated_importance_sampling_type: icepop}]}
signals:
  reward: [Avg Reward, Avg Total Reward, reward]
  reward_min: [total_reward/min]
  reward_max: [total_reward/max]
  advantage_max: [advantages/max]
  eval_reward: [validation/accuracy]
  kl_token: [{name: kl_penalty, implies: {kl.estimator: k3, kl.placement: loss}}]
  sampler_kl_token:
    - {name: gen_kl_error, unless: other_kl_estimator}
    - {name: Generation KL Error, unless: other_kl_estimator}
  sampler_gap_abs: [token_abs_logprob_error]
  sampler_probability_ratio: [token_mult_prob_error]
  importance_weight: [sampling_importance_ratio]
  capped_fraction: [{name: is_oob_ratio, when: truncates_weights}]
  masked_fraction: [{name: is_oob_ratio, when: masks_weights}]
  router_balance_loss:
    - moe/load_balancing_loss
    - moe/seq_load_balancing_loss
    - moe/global_load_balancing_loss
  grad_norm: [grad_norm]
  entropy: [approx_entropy]
  response_length: [Mean Generation Length, mean_gen_tokens_per_sample]
  truncated_fraction: [truncation_rate]
  loss: [loss]
  lr: [lr]
  step_seconds: [Total step time, timing/train/total_step_time]
  rollout_seconds: [generation, timing/train/generation]
settings:
  model.name: policy.model_name
  steps: grpo.max_num_steps
  batch.groups: grpo.num_prompts_per_step
  batch.group_size: grpo.num_generations_per_prompt
  sampling.temperature: policy.generation.temperature
  sampling.max_new_tokens: policy.generation.max_new_tokens
  optimizer.lr: policy.optimizer.kwargs.lr
  optimizer.max_grad_norm: policy.max_grad_norm
  kl.coef: loss_fn.reference_policy_kl_penalty
  memory.micro_batch: policy.train_micro_batch_size
  memory.sampler_share: policy.generation.vllm_cfg.gpu_memory_utilization
