# A search agent on the tiny test model: it looks up a key, and answers from the passage.
steps: 10
model: {name: pocket}
task: {name: pocket-search}
data: {template: "{prompt}\n", holdout: 32}
search: {max_turns: 2, think: false}
warmup: {steps: 110, batch_size: 8, lr: 1.2e-2}
batch: {groups: 8, group_size: 4}
sampling: {max_new_tokens: 6}
advantage: {baseline: group, std: group}
optimizer: {lr: 1.0e-4}
checkpoint: {every_steps: 5}
eval: {before_training: true}
