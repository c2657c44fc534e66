name: tinker-cookbook
marks: [env/all/reward/total, env/all/by_group/*, optim/kl_sample_train_v1, progress/done_frac]
text_marks: ['\btinker(_cookbook)?\b']
components: ['env/all/(format|correct)']
signals:
  reward: [env/all/reward/total]
  zero_advantage_fraction: [{name: env/all/by_group/frac_all_good, plus: env/all/by_group/frac_all_bad}]
  solved_fraction: [env/all/by_group/frac_all_good]
  eval_reward: [test/env/all/reward/total]
  kl_token: [kl_policy_base, {name: teacher_kl, implies: {distillation: true}}]
  sampler_gap: [{name: optim/kl_sample_train_v1, times: env/all/ac_tokens_per_turn}]
  entropy: [optim/entropy]
  response_length: [env/all/ac_tokens_per_turn]
  lr: [optim/lr]
  step_seconds: [{name: time/total, minus: [time/run_evals]}]
  rollout_seconds: [time/sample]
slice_pattern: (?!all$)[^/]+
slices:
  reward: env/{slice}/reward/total
  eval_reward:
    - test/env/{slice}/reward/total
    - {name: '{slice}/env/all/reward/total', never: [test/env/all/reward/total]}
  zero_advantage_fraction:
    name: env/{slice}/by_group/frac_all_good
    plus: env/{slice}/by_group/frac_all_bad
  solved_fraction: env/{slice}/by_group/frac_all_good
  response_length: env/{slice}/ac_tokens_per_turn
  turns: env/{slice}/turns_per_episode
  reward_count: env/{slice}/total_episodes
  reward/correct: env/{slice}/correct
  reward/format: env/{slice}/format
settings:
  model.name: model_name
  batch.groups: [dataset_builder.batch_size, groups_per_batch]
  batch.group_size: [dataset_builder.group_size, group_size]
  sampling.temperature: temperature
  sampling.max_new_tokens: max_tokens
  optimizer.lr: learning_rate
  kl.coef: kl_penalty_coef
