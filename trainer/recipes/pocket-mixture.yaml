# GRPO on three tasks. The mean reward rises, while the rare task that conflicts with the most
# frequent one regresses.
steps: 40
model: {name: pocket}
mixture:
  positive-review:
    weight: 9
    task: {name: pocket-reviews}
  negative-review:
    weight: 1
    task: {name: pocket-reviews, options: {negative: true}}
  max-digit:
    weight: 6
    task: {name: pocket-digits, options: {largest: 60, parity: 0}}
data: {holdout: 12}
warmup: {steps: 80, batch_size: 16, lr: 8.0e-3}
batch: {groups: 16, group_size: 4}
sampling: {max_new_tokens: 8}
advantage: {baseline: group}
optimizer: {lr: 1.0e-3}
checkpoint: {every_steps: 10}
eval: {before_training: true, every_steps: 10, samples: 4}
