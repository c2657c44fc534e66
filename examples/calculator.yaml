# From the repository's root: rollscope train examples/calculator.yaml
# The model is too small to follow instructions, so a warmup teaches it the format of a call.
steps: 12
model: {name: EleutherAI/pythia-14m, train_layers: 6}
task:
  name: examples/calculator.py:Products
  tools: [examples/calculator.py:calculate]
  max_turns: 3
data: {template: "{prompt}\n", holdout: 64}
warmup: {steps: 240, batch_size: 8, lr: 1.0e-3}
batch: {groups: 8, group_size: 4}
sampling: {max_new_tokens: 48}
advantage: {baseline: group, std: group}
optimizer: {lr: 3.0e-5}
eval: {before_training: true}
