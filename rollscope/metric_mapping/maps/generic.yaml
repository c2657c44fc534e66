# For a log of no known trainer. A metric that is named like a signal is that signal, and others are
# told from their words.
name: generic
prefixes: [train/, train_, training/]
components: ['reward/(?!mean$|avg$|std$|min$|max$|median$)([^/]+)']
signals:
  kl_old: [ppo_kl]
  zero_advantage_fraction: [frac_reward_zero_std]
  policy_loss: [pg_loss]
  clip_fraction: [pg_clipfrac]
  rollout_seconds: [rollout_time]
  peak_gpu_memory_bytes: [{name: memory_gb, scale: 1073741824}]
settings:
  batch.group_size: [num_generations, group_size, group]
  sampling.max_new_tokens: [max_new_tokens, max_completion_length, max_tokens]
  sampling.temperature: temperature
  optimizer.lr: [learning_rate, lr]
