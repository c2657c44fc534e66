name: ragen
extends: verl
marks: [train/*/num_actions, train/*/success, val-env/**, rollout/in_group_*]
config_marks: [es_manager.**, agent_proxy.**]
text_marks: ['\bragen\b']
signals:
  # With rewards normalised in each group, the score is always 0.
  reward: [{name: critic/score/mean, unless_zero: true}, train/*/success]
  group_reward_std: [rollout/in_group_reward_std, rollout/in_group_std]
  kept_fraction: [rollout/filter_kept_ratio]
  # verl's two cover the whole dialogue, and the longest one in the batch.
  response_length: [train/response_length]
  truncated_fraction: null
  eval_reward:
    - {name: val-env/*/success, beside: train/*/success}
settings:
  batch.groups: es_manager.train.env_groups
  batch.group_size: es_manager.train.group_size
  sampling.max_new_tokens: actor_rollout_ref.rollout.response_length
  optimizer.max_grad_norm: actor_rollout_ref.actor.grad_clip
  critic.optimizer.max_grad_norm: critic.grad_clip
  filter.strategy: []
