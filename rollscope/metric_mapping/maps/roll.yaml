name: roll
marks: [system/step, system/global_step, system/samples, actor_train/*, token/response_length/*, actor/policykl*]
text_marks: ['\broll/pipeline\b']
weight: 4
signals:
  reward: [critic/score/mean]
  reward_min: [critic/score/min]
  reward_max: [critic/score/max]
  advantage_max: [critic/advantages/max]
  eval_reward: [val_correct/all/mean, val/score/mean]
  kl_token: [actor/kl_loss*, critic/kl]
  approx_kl_old: [actor/approxkl*]
  grad_norm: [actor_train/grad_norm]
  entropy: [critic/entropy/mean]
  response_length: [token/response_length/mean, tokens/response_length/mean]
  response_length_max: [token/response_length/max]
  loss: [actor/total_loss*]
  policy_loss: [actor/pg_loss*]
  clip_fraction: [actor/clipfrac*]
  lr: [actor/lr]
  step_seconds: [time/step_total]
  rollout_seconds: [time/step_generate]
settings:
  batch.groups: rollout_batch_size
  batch.group_size: num_return_sequences_in_group
  sampling.max_new_tokens: response_length
  optimizer.lr: actor_train.training_args.learning_rate
