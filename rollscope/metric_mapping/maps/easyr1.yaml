name: easyr1
extends: verl
marks: [reward/overall, val/reward_score]
config_marks: [worker.actor.**]
components: ['reward/(?!overall$)([^/]+)']
signals:
  eval_reward: [val/reward_score]
settings:
  model.name: worker.actor.model.model_path
  steps: trainer.max_steps
  batch.groups: data.rollout_batch_size
  batch.group_size: worker.rollout.n
  batch.epochs: worker.actor.ppo_epochs
  sampling.temperature: worker.rollout.temperature
  sampling.top_k: worker.rollout.top_k
  sampling.top_p: worker.rollout.top_p
  optimizer.lr: worker.actor.optim.lr
  optimizer.max_grad_norm: worker.actor.max_grad_norm
  kl.coef: algorithm.kl_coef
  kl.estimator: algorithm.kl_penalty
  loss.clip: {name: worker.actor.clip_ratio_low, also: worker.actor.clip_ratio_high}
  loss.dual_clip: worker.actor.clip_ratio_dual
  memory.micro_batch: worker.actor.micro_batch_size_per_device_for_update
  memory.sampler_share: worker.rollout.gpu_memory_utilization
  filter.strategy: algorithm.online_filtering
  loss.kind: []
  loss.entropy_coef: []
  loss.behaviour_weight: []
  loss.behaviour_cap: []
