# GRPO on generated arithmetic, through the chat template. The response is prefilled, so that it
# needs only a few tokens and a step runs on two cores.
steps: 12
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, train_layers: 6}
task: {name: math}
data: {chat: true, system_prompt: Be brief., response_prefix: The answer is, holdout: 64}
batch: {groups: 8, group_size: 8}
sampling: {max_new_tokens: 5}
advantage: {baseline: group, std: group}
kl: {coef: 0.05, placement: loss, estimator: k3, clamp: 10}
optimizer: {lr: 1.0e-4}
checkpoint: {every_steps: 6}
eval: {before_training: true, samples: 2}
