name: verl
marks: [actor/**, critic/**, global_seqlen/*, timing_s/**, val-core/**, val/test_score**, train/lr(1e-3), critic/score/mean, actor/pg_loss, actor/ppo_kl, timing_s/step]
config_marks: [actor_rollout_ref.**]
text_marks: ['\bverl\b', 'ray_trainer\.py', 'TaskRunner']
signals:
  reward: [episode/reward/mean, critic/score/mean, critic/rewards/mean]  # verl-agent's score is by turn.
  reward_min: [{name: critic/score/min, beside: critic/score/mean}]
  reward_max: [{name: critic/score/max, beside: critic/score/mean}]
  advantage_max: [critic/advantages/max]
  eval_reward:  # Otherwise it is the mean of the slices.
    - val-core/unknown/reward/mean@*
    - val-aux/unknown/reward/mean@*
    - val/test_score
    - val/test_score/unknown
    - {name: val/success_rate, unless: val/test_score/**}
  # All three are token means. The loss is k3 unless the config says otherwise.
  kl_token:
    - name: actor/reward_kl_penalty
      <<: &in_reward
        implies: {kl.placement: reward}
        settings: {kl.estimator: algorithm.kl_penalty, kl.coef: algorithm.kl_ctrl.kl_coef}
    - {name: critic/kl, <<: *in_reward}
    - {name: actor/kl_loss, implies: {kl.estimator: k3, kl.placement: loss}}
  kl_coef: [actor/reward_kl_penalty_coeff, critic/kl_coeff, actor/kl_coef]
  kl_old: [actor/ppo_kl]
  sampler_gap:
    - {name: rollout_corr/kl, times: response_length/mean, unless_zero: true}
    - {name: actor/rollout_corr/kl, times: response_length/mean}  # In bypass mode.
  sampler_probability_gap: [training/rollout_probs_diff_mean]
  importance_weight: [rollout_corr/rollout_is_mean, actor/rollout_corr/rollout_is_mean]
  sampler_kl_token: [rollout_corr/k3_kl, actor/rollout_corr/k3_kl]
  effective_sample_fraction:
    - rollout_corr/rollout_is_eff_sample_size
    - actor/rollout_corr/rollout_is_eff_sample_size
  # With a lower bound too (IcePop), a weight out of bounds is masked instead of truncated.
  capped_fraction:
    - {name: rollout_corr/rollout_is_ratio_fraction_high, unless: rollout_corr/rollout_is_oob_ratio}
  masked_fraction:
    - rollout_corr/rollout_rs_masked_fraction
    - rollout_corr/rollout_is_oob_ratio
    - actor/rollout_corr/rollout_rs_masked_fraction
    - actor/rollout_corr/rollout_is_oob_ratio
  staleness: [training/off_policy/trajectory_staleness_worst/max]
  stale_groups: [training/off_policy/evicted_samples]
  expert_imbalance: [rollout/moe/max_vio/max]
  grad_norm: [actor/grad_norm]
  critic_grad_norm: [critic/grad_norm]
  entropy: [actor/entropy, actor/entropy_loss]
  response_length: [response_length/mean]
  truncated_fraction: [response_length/clip_ratio]
  response_length_max: [response_length/max]
  dropped_groups: [training/filter_groups/evicted_samples]  # It counts groups.
  host_memory_bytes: [{name: perf/cpu_memory_used_gb, scale: 1073741824}]
  peak_gpu_memory_bytes: [{name: perf/max_memory_allocated_gb, scale: 1073741824}]
  refill_rounds: [train/num_gen_batches]
  loss: [train/loss]
  policy_loss: [actor/pg_loss]
  value_loss: [critic/vf_loss]
  clip_fraction: [actor/pg_clipfrac]
  lr: [actor/lr, {name: actor/lr(1e-4), scale: 1.0e-4}, {name: train/lr(1e-3), scale: 1.0e-3}]
  step_seconds:
    # Validation was within the step until 0.6. Saving is within it in most releases.
    - name: timing_s/step
      may_include: [timing_s/testing, timing_s/save_checkpoint]
      parts:
        - timing_s/gen
        - timing_s/old_log_prob
        - timing_s/ref
        - timing_s/values
        - timing_s/adv
        - timing_s/update_critic
        - timing_s/update_actor
        - timing_s/update_weights
    - name: timing/gen
      plus: [timing/ref, timing/values, timing/adv, timing/update_critic, timing/update_actor]
  rollout_seconds: [timing_s/gen, timing/gen]
# A data source may have slashes, as openai/gsm8k does. Rows without one are `unknown`.
slice_pattern: (?!unknown$).+
slices:
  eval_reward:
    - val-core/{slice}/reward/mean@*
    - val-aux/{slice}/reward/mean@*  # If the reward function also returns `acc`.
    - val/test_score/{slice}
    - val-core/{slice}/*/mean@*
    - val/{slice}_success_rate  # verl-agent's.
  reward/success: episode/{slice}_success_rate
settings:
  model.name: actor_rollout_ref.model.path
  steps: trainer.total_training_steps
  batch.groups: data.train_batch_size
  batch.group_size: actor_rollout_ref.rollout.n
  batch.epochs: actor_rollout_ref.actor.ppo_epochs
  sampling.temperature: actor_rollout_ref.rollout.temperature
  sampling.top_k: actor_rollout_ref.rollout.top_k
  sampling.top_p: actor_rollout_ref.rollout.top_p
  sampling.max_new_tokens: data.max_response_length
  optimizer.lr: actor_rollout_ref.actor.optim.lr
  # Only the legacy workers, and releases with no clip_grad, read grad_clip.
  optimizer.max_grad_norm:
    - name: actor_rollout_ref.actor.grad_clip
      also: actor_rollout_ref.actor.optim.clip_grad
      when_any: trainer.use_legacy_worker_impl
    - actor_rollout_ref.actor.optim.clip_grad
    - {name: actor_rollout_ref.actor.grad_clip, whole: true}
  critic.optimizer.lr: critic.optim.lr
  critic.optimizer.max_grad_norm:
    - {name: critic.grad_clip, also: critic.optim.clip_grad, when_any: trainer.use_legacy_worker_impl}
    - critic.optim.clip_grad
    - {name: critic.grad_clip, whole: true}
  kl.coef:
    - {name: algorithm.kl_ctrl.kl_coef, when_any: algorithm.use_kl_in_reward}
    - name: actor_rollout_ref.actor.kl_loss_coef
      needs: {actor_rollout_ref.actor.use_kl_loss: true}
  kl.estimator: actor_rollout_ref.actor.kl_loss_type
  loss.clip:
    - name: actor_rollout_ref.actor.clip_ratio_low
      also: [actor_rollout_ref.actor.clip_ratio_high]
    - {name: actor_rollout_ref.actor.clip_ratio, whole: true}
  loss.kind: actor_rollout_ref.actor.policy_loss.loss_mode
  loss.dual_clip: actor_rollout_ref.actor.clip_ratio_c
  loss.entropy_coef: actor_rollout_ref.actor.entropy_coeff
  loss.behaviour_weight: algorithm.rollout_correction.rollout_is
  loss.behaviour_cap: algorithm.rollout_correction.rollout_is_threshold
  memory.micro_batch:
    - name: actor_rollout_ref.actor.ppo_max_token_len_per_gpu
      when_any: actor_rollout_ref.actor.use_dynamic_bsz
    - actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu
    - {name: actor_rollout_ref.actor.ppo_micro_batch_size, whole: true}
  memory.sampler_share: actor_rollout_ref.rollout.gpu_memory_utilization
  filter.strategy: algorithm.filter_groups.enable
  # The DAPO recipe reads it, and the default trainer does not.
  filter.max_rounds:
    name: algorithm.filter_groups.max_num_gen_batches
    when_any: [train/num_gen_batches, refill]
values:
  loss.kind: {ppo: vanilla}
  kl.estimator: {k1: kl, k2: mse, k3: low_var_kl}
  sampling.top_k: {0: -1}
  loss.behaviour_weight: {truncate: token}
  filter.strategy: {zero_variance: true, none: false}
