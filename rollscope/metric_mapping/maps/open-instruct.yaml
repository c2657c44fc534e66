name: open-instruct
marks: [objective/verifiable_*, val/sequence_lengths, val/num_stop_token_ids, val/stop_rate, tokens_per_second]
weight: 20
signals:
  reward: [objective/scores, scores]
  kl: [objective/kl]
  kl_token: [objective/kl_avg]
  entropy: [policy/entropy_avg]
  response_length: [val/sequence_lengths]
  policy_loss: [loss/policy_avg]
  value_loss: [loss/value_avg]
  clip_fraction: [policy/clipfrac_avg]
  approx_kl_old: [policy/approxkl_avg]
  lr: [lr]
settings:
  batch.group_size: [num_samples_per_prompt_rollout, number_samples_per_prompt]
  sampling.temperature: temperature
  sampling.max_new_tokens: response_length
  optimizer.lr: learning_rate
  kl.coef: beta
