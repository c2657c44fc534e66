name: art
prefixes: [train/]
marks: [train/reward_std_dev, val/reward_std_dev, train/exception_rate, reward/std_dev, reward/exception_rate]
text_marks: ['site-packages/art/']
signals:
  reward: [reward, reward/mean]
  group_reward_std: [reward_std_dev, reward/std_dev]
  reward_error_fraction: [exception_rate, reward/exception_rate]
  eval_reward: [val/reward]
  grad_norm: [grad_norm, loss/grad_norm]
  entropy: [entropy, loss/entropy]
  response_length: [completion_tokens]
  loss: [loss, loss/train]
settings:
  optimizer.lr: learning_rate
