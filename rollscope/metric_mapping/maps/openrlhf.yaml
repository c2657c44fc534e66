name: openrlhf
prefixes: [train/]
marks: [actor_lr, act_lr, critic_lr, total_length, glen, gen_len, ppo_clip_ratio, return]
config_marks: [n_samples_per_prompt, rollout.n_samples_per_prompt, actor_learning_rate]
text_marks: ['\bopenrlhf\b']
weight: 2
signals:
  reward: [reward, rm]
  group_reward_std: [group_reward_std]
  kept_fraction: [{name: dynamic_filtering_pass_rate, scale: 0.01}]
  kl_token: [kl]
  kl_old: [ppo_kl]
  sampler_gap: [{name: vllm_kl, times: response_length}]
  grad_norm: [actor_grad_norm, grad_norm]
  critic_grad_norm: [critic_grad_norm]
  entropy: [entropy_loss, ent_loss]
  response_length: [response_length, gen_len, glen]
  truncated_fraction: [truncated, response_clip_ratio]
  policy_loss: [policy_loss, act_loss, pg]
  value_loss: [critic_loss]
  clip_fraction: [ppo_clip_ratio]
  lr: [actor_lr, act_lr]
  step_seconds: [timing/step_total]
  rollout_seconds: [timing/generation]
# Current releases nest their flags. An older one shows in its own flags, or in its metrics' names.
slice_pattern: .+
slices:
  eval_reward: eval/{slice}_pass1
settings:
  memory.micro_batch:
    - {name: --train.max_tokens_per_gpu, when_any: --train.dynamic_batch_enable}
    - {name: --train_max_tokens_per_gpu, when_any: --use_dynamic_batch}
    - name: --micro_train_batch_size
      when_any: &flat [--pretrain, --rollout_batch_size, --n_samples_per_prompt, --actor_learning_rate, glen]
    - --train.micro_batch_size
  memory.sampler_share:
    - {name: --vllm_gpu_memory_utilization, when_any: *flat}
    - --vllm.gpu_memory_utilization
  batch.groups:
    - {name: --rollout_batch_size, when_any: *flat}
    - --rollout.batch_size
  batch.group_size:
    - {name: --n_samples_per_prompt, when_any: *flat}
    - --rollout.n_samples_per_prompt
  batch.epochs:
    - {name: --max_epochs, when_any: *flat}
    - --train.max_epochs
  sampling.temperature:
    - {name: --temperature, when_any: *flat}
    - --rollout.temperature
  sampling.top_p:
    - {name: --top_p, when_any: *flat}
    - --rollout.top_p
  sampling.max_new_tokens:
    - {name: --generate_max_len, when_any: *flat}
    - --rollout.max_new_tokens
  optimizer.lr:
    - {name: --actor_learning_rate, when_any: *flat}
    - --actor.adam.lr
  optimizer.max_grad_norm:
    - {name: --max_norm, when_any: *flat}
    - --actor.max_norm
  kl.coef:
    - {name: --init_kl_coef, when_any: *flat}
    - --algo.kl.init_coef
  kl.estimator:
    - {name: --kl_estimator, when_any: *flat}
    - --algo.kl.estimator
  loss.clip:
    - {name: --eps_clip, when_any: *flat}
    - --actor.eps_clip
  loss.dual_clip:
    - {name: --dual_clip, when_any: *flat}
    - --actor.dual_clip
  loss.entropy_coef:
    - {name: --entropy_loss_coef, when_any: *flat}
    - --actor.entropy_coef
