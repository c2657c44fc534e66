# The reward saturates, so solved groups have zero variance, and dynamic sampling needs more and
# more rounds. Healthy baseline: reward.output=logit.
recipe: sentiment-grpo
steps: 30
model: {train_layers: 1}
batch: {groups: 6, group_size: 4}
reward: {output: label}
filter: {strategy: zero_variance, max_rounds: 4}
kl: {coef: 0.01}
optimizer: {lr: 2.0e-4}
checkpoint: {every_steps: 5}
eval: {before_training: false, every_steps: null}
