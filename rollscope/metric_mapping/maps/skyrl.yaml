name: skyrl
marks: [reward/avg_raw_reward, generate/avg_num_tokens, policy/policy_entropy, loss/avg_final_rewards]
config_marks: [generator.n_samples_per_prompt]
text_marks: ['\bskyrl\w*']
signals:
  reward: [reward/avg_raw_reward]
  eval_reward: [eval/all/avg_score]
  kl_token: [policy/policy_kl, loss/avg_kl]
  sampler_gap_abs: [policy/rollout_train_logprobs_abs_diff_mean]
  grad_norm: [policy/grad_norm, policy/raw_grad_norm]
  entropy: [policy/policy_entropy]
  response_length: [generate/avg_assistant_tokens, generate/avg_num_tokens]
  response_length_max: [generate/max_num_tokens]
  loss: [policy/final_loss]
  policy_loss: [policy/policy_loss]
  lr: [policy/policy_lr]
  step_seconds: [timing/step]
  rollout_seconds: [timing/generate]
slice_pattern: (?!all$)[^/]+
slices:
  eval_reward: eval/{slice}/avg_score
settings:
  batch.groups: trainer.train_batch_size
  batch.group_size: generator.n_samples_per_prompt
  sampling.temperature: generator.sampling_params.temperature
  sampling.max_new_tokens: generator.sampling_params.max_generate_length
  optimizer.lr: trainer.policy.optimizer_config.lr
  optimizer.max_grad_norm: trainer.policy.optimizer_config.max_grad_norm
  kl.coef: {name: trainer.algorithm.kl_loss_coef, needs: {trainer.algorithm.use_kl_loss: true}}
