# GRPO with dynamic sampling, on questions about digits. Most stay hard enough to learn from.
steps: 24
model: {name: pocket}
task: {name: pocket-digits}
data: {holdout: 96}
warmup: {steps: 80, batch_size: 16, lr: 8.0e-3}
batch: {groups: 16, group_size: 4}
sampling: {max_new_tokens: 3}
filter: {strategy: zero_variance, max_rounds: 8}
advantage: {baseline: group, std: group}
optimizer: {lr: 5.0e-4}
checkpoint: {every_steps: 2}
eval: {before_training: true, samples: 4}
