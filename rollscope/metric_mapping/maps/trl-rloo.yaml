# Its metrics have GRPO's names, so only its config or a traceback tells it apart.
name: trl-rloo
extends: trl
config_marks: [normalize_advantages, reward_clip_range]
text_marks: ['rloo_trainer']
signals:
  kl_token: [{name: kl, implies: {kl.estimator: k1, kl.placement: reward}}]
settings:
  loss.behaviour_weight: []
