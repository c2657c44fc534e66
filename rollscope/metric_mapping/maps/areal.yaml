name: areal
prefixes: [ppo_actor/, grpo_actor/]
marks: [ppo_actor/**, grpo_actor/**, timeperf/*]
config_marks: [gconfig.**, allocation_mode]
text_marks: ['\b(areal|realhf)\b']
signals:
  reward: [task_reward/avg, rollout/reward]
  reward_min: [task_reward/min]
  reward_max: [task_reward/max]
  advantage_max: [advantages/max]
  eval_reward: [eval-rollout/reward]
  # approx_kl is to the proximal policy and behave_approx_kl to the sampler: neither is to the
  # reference. Both are the later policy's log-probability less the earlier one's.
  kl_old: [{name: update/approx_kl/avg, scale: -1}, {name: approx_kl/avg, scale: -1}]
  importance_weight: [update/behave_imp_weight/avg, behave_imp_weight/avg]
  grad_norm: [update/grad_norm, grad_norm]
  critic_grad_norm: [ppo_critic/grad_norm]
  entropy: [update/entropy/avg, entropy/avg]
  response_length: [{name: seq_len/avg, minus: [prompt_len/avg]}]
  # no_eos_ratios is the share of sequences as long as the batch's longest, cut off or not.
  policy_loss: [update/actor_loss/avg, actor_loss/avg]
  value_loss: [ppo_critic/critic_loss/avg]
  clip_fraction: [update/clip_ratio/avg, clip_ratio/avg]
  lr: [update/lr, lr]
  # The wait for rollouts is near 0 while generation keeps ahead, so only the sum is telling.
  step_seconds:
    - name: timeperf/train_step
      plus:
        - timeperf/rollout
        - timeperf/recompute_logp
        - timeperf/ref_logp
        - timeperf/compute_advantage
        - timeperf/update_weights
  sync_seconds: [timeperf/update_weights]
settings:
  memory.micro_batch: actor.mb_spec.max_tokens_per_mb
  model.name: actor.path
  batch.groups: train_dataset.batch_size
  batch.group_size: gconfig.n_samples
  sampling.temperature: gconfig.temperature
  sampling.top_p: gconfig.top_p
  sampling.max_new_tokens: gconfig.max_new_tokens
  optimizer.lr: actor.optimizer.lr
  optimizer.max_grad_norm: actor.optimizer.gradient_clipping
  kl.coef: actor.kl_ctl
  kl.estimator: actor.kl_estimator
  loss.clip:
    - {name: actor.eps_clip, also: actor.eps_clip_higher, when_any: actor.eps_clip_higher}
    - actor.eps_clip
  loss.dual_clip: actor.c_clip
  asynchronous.max_staleness: rollout.max_head_offpolicyness
