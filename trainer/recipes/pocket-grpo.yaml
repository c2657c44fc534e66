# GRPO on the tiny test model, which learns to complete reviews positively. It needs no download.
steps: 30
model: {name: pocket}
task: {name: pocket-reviews}
data: {holdout: 6}
warmup: {steps: 60, batch_size: 16, lr: 1.2e-2}
batch: {groups: 8, group_size: 4}
sampling: {max_new_tokens: 10}
advantage: {baseline: group}
kl: {coef: 0.1, placement: loss, estimator: k3}
optimizer: {lr: 1.0e-3}
checkpoint: {every_steps: 5}
eval: {before_training: true, samples: 16}
