# Both of TRL's PPO trainers. Their objective/kl is k1, summed over each response.
name: trl-ppo
prefixes: [train/]
marks: [objective/*, ppo/**, env/reward_mean, policy/*_avg, loss/*_avg]
text_marks: ['trl/trainer/ppo_trainer']
weight: 3
signals:
  reward: [env/reward_mean, ppo/mean_scores, objective/scores]
  reward_std: [env/reward_std, ppo/std_scores]
  kl: [objective/kl]
  kl_coef: [objective/kl_coef]
  # objective/entropy is a sum over the response, and so no entropy per token.
  entropy: [ppo/policy/entropy, policy/entropy_avg]
  response_length: [tokens/responses_len_mean]
  loss: [ppo/loss/total]
  policy_loss: [ppo/loss/policy, loss/policy_avg]
  value_loss: [ppo/loss/value, loss/value_avg]
  clip_fraction: [ppo/policy/clipfrac, policy/clipfrac_avg]
  approx_kl_old: [ppo/policy/approxkl, policy/approxkl_avg]
  kl_old: [ppo/policy/policykl]
  lr: [ppo/learning_rate, lr]
  step_seconds: [time/ppo/total]
settings:
  batch.groups: batch_size
  batch.epochs: [{name: num_ppo_epochs, when_any: policy/approxkl_avg}, ppo_epochs, num_ppo_epochs]
  sampling.temperature:
    - {name: temperature, when_any: policy/approxkl_avg}
    - generation_kwargs.temperature
  sampling.top_k: generation_kwargs.top_k
  sampling.top_p: generation_kwargs.top_p
  sampling.min_new_tokens:
    - {name: generation_kwargs.min_new_tokens, when_any: generation_kwargs.min_new_tokens}
    - generation_kwargs.min_length
  sampling.no_repeat_ngram_size: generation_kwargs.no_repeat_ngram_size
  optimizer.lr: learning_rate
  optimizer.max_grad_norm: max_grad_norm
  kl.coef: [{name: kl_coef, when_any: policy/approxkl_avg}, init_kl_coef, kl_coef]
  loss.clip: cliprange
values:
  sampling.min_new_tokens: {0: -1}
