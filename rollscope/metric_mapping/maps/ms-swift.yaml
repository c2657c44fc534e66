name: ms-swift
extends: trl
marks: [memory(GiB), train_speed(iter/s), train_speed(s/it), token_acc]
text_marks: ['\bswift\b']
conditions:
  kl_in_reward:
    config:
      - {kl_in_reward: true}
      - {kl_in_reward: null, advantage_estimator: rloo}
      - {kl_in_reward: null, advantage_estimator: reinforce_plus_plus}
    negative: kl
ignore: [kl]  # TRL's entry must not apply.
signals:
  # In the reward it is k1 summed over each response, and in the loss a token mean of k3.
  kl: [{name: kl, when: kl_in_reward, implies: {kl.estimator: k1, kl.placement: reward}}]
  kl_token: [{name: kl, unless: kl_in_reward, implies: {kl.estimator: k3, kl.placement: loss}}]
  reward_std: null
  group_reward_std: [reward_std]
