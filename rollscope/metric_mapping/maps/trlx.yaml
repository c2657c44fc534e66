name: trlx
marks: [losses/*_loss, policy/sqrt_kl, rollout_scores/*, exp_scores/*, kl_ctl_value]
config_marks: [method.init_kl_coef]
text_marks: ['\btrlx\b']
signals:
  reward: [rollout_scores/mean, exp_scores/mean]
  reward_std: [rollout_scores/std, exp_scores/std]
  eval_reward: [reward/mean]
  # Both are logged as square roots, of an estimate that cannot be negative.
  kl_k3: [{name: policy/sqrt_kl, power: 2}]
  kl_token: [{name: policy/kl_per_token, power: 2, implies: {kl.estimator: k3}}]
  kl_coef: [kl_ctl_value]
  approx_kl_old: [policy/approx_kl]
  loss: [losses/total_loss]
  policy_loss: [losses/policy_loss]
  value_loss: [losses/value_loss]
  clip_fraction: [policy/clipfrac]
  lr: [learning_rate_group_0]
  rollout_seconds: [time/rollout_time, time/exp]
settings:
  model.name: model.model_path
  steps: train.total_steps
  batch.groups: method.num_rollouts
  batch.epochs: method.ppo_epochs
  sampling.temperature: method.gen_kwargs.temperature
  sampling.top_k: method.gen_kwargs.top_k
  sampling.top_p: method.gen_kwargs.top_p
  sampling.min_new_tokens: method.gen_kwargs.min_new_tokens
  sampling.no_repeat_ngram_size: method.gen_kwargs.no_repeat_ngram_size
  sampling.max_new_tokens: method.gen_kwargs.max_new_tokens
  optimizer.lr: optimizer.kwargs.lr
  kl.coef: method.init_kl_coef
  loss.clip: method.cliprange
