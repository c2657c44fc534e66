# GRPO on generated two-hop questions, searched with E5 and FAISS in the trainer's process.
# The warmup teaches the format, but half of its episodes guess after one search.
steps: 12
model: {name: EleutherAI/pythia-14m, train_layers: 6}
task: {name: search}
data: {template: "Question: {prompt}\n", holdout: 100}
retrieval: {top_k: 2}
search: {max_turns: 3, hasty_demonstrations: 0.5}
warmup: {steps: 120, batch_size: 8, lr: 1.0e-3}
batch: {groups: 8, group_size: 4}
sampling: {max_new_tokens: 32}
advantage: {baseline: group, std: group}
kl: {coef: 0.01, placement: loss, estimator: k3, clamp: 10}
optimizer: {lr: 3.0e-5}
checkpoint: {every_steps: 6}
eval: {before_training: true}
