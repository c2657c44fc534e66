name: slime
marks: [rollout/raw_reward, rollout/response_lengths, train/lr-pg_*, train/pg_loss, perf/train_wait_time]
config_marks: [sglang_*, rollout_max_response_len]
text_marks: ['\bslime\b']
update_axis: train/
conditions:
  truncates_weights: {config: [{use_tis: true, custom_tis_function_path: null}]}
signals:
  # rollout/rewards is centred in each group.
  reward: [rollout/raw_reward]
  kl_token: [train/kl_loss, {name: rollout/kl, unless_zero: true}]
  kl_old: [train/ppo_kl]
  sampler_gap_abs: [train/train_rollout_logprob_abs_diff]
  importance_weight: [train/tis]
  sampler_kl_token: [train/mis_k3_kl]
  # A custom function, such as IcePop's, may log masked tokens under this name.
  capped_fraction: [{name: train/tis_clipfrac, when: truncates_weights}]
  grad_norm: [train/grad_norm]
  critic_grad_norm: [train/critic-grad_norm]
  entropy: [train/entropy_loss, rollout/entropy]
  response_length: [rollout/response_lengths, rollout/response_len/mean]
  truncated_fraction: [rollout/truncated, rollout/truncated_ratio]
  response_length_max: [rollout/response_len/max]
  flat_groups: [{name: rollout/zero_std/count_*, summed: true}]
  dropped_groups: [{name: rollout/dynamic_filter/drop_zero_std_*, summed: true}]
  dropped_solved_groups: [rollout/dynamic_filter/drop_zero_std_1.0]
  loss: [train/loss]
  policy_loss: [train/pg_loss]
  value_loss: [train/critic-value_loss]
  clip_fraction: [train/pg_clipfrac]
  lr: [train/lr-pg_0]
  step_seconds: [perf/step_time]
  rollout_seconds: [perf/rollout_time]
  sync_seconds: [perf/update_weights_time]
slice_pattern: (?!step$|.*-(truncated_ratio|pass@\d+)$)[^/]+
slices:
  eval_reward: eval/{slice}
settings:
  memory.micro_batch:
    - {name: --max-tokens-per-gpu, when_any: --use-dynamic-batch-size}
    - --micro-batch-size
  memory.sampler_share: --sglang-mem-fraction-static
  batch.groups: --rollout-batch-size
  batch.group_size: --n-samples-per-prompt
  sampling.temperature: --rollout-temperature
  sampling.top_k: --rollout-top-k
  sampling.top_p: --rollout-top-p
  sampling.max_new_tokens: --rollout-max-response-len
  optimizer.lr: --lr
  optimizer.max_grad_norm: --clip-grad
  kl.coef:
    - {name: --kl-coef, when_any: --kl-coef}
    - {name: --kl-loss-coef, needs: {--use-kl-loss: true}}
  kl.estimator: --kl-loss-type
  loss.clip: {name: --eps-clip, also: --eps-clip-high}
  loss.kind: --advantage-estimator
  loss.dual_clip: --eps-clip-c
  loss.entropy_coef: --entropy-coef
  loss.behaviour_weight: --use-tis
  loss.behaviour_cap: {name: --tis-clip, needs: {--use-tis: true}}
values:
  kl.estimator: {k3: low_var_kl}
  sampling.top_k: {0: -1}
  loss.behaviour_weight: {truncate: true}
