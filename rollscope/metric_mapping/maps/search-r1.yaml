name: search-r1
extends: verl
marks: [env/number_of_valid_search, env/ratio_of_valid_action, state_tokens/*]
config_marks: [retriever.url]
settings:
  batch.group_size: actor_rollout_ref.rollout.n_agent
  optimizer.max_grad_norm: actor_rollout_ref.actor.grad_clip
  critic.optimizer.max_grad_norm: critic.grad_clip
  loss.clip: actor_rollout_ref.actor.clip_ratio
  memory.micro_batch: actor_rollout_ref.actor.ppo_micro_batch_size
  loss.dual_clip: []
  loss.behaviour_weight: []
  loss.behaviour_cap: []
  filter.strategy: []
