# PPO with a value head: continue film-review openings so that they read as positive.
steps: 24
model: {name: EleutherAI/pythia-14m, train_layers: 2}
task: {name: sentiment}
data: {min_prompt_tokens: 4, max_prompt_tokens: 8, holdout: 64}
batch: {groups: 48, group_size: 1, epochs: 2}
sampling: {max_new_tokens: 12}
advantage: {lam: 0.95, whiten: batch}
kl: {coef: 0.2, placement: reward, estimator: k1, target: 6}
loss: {value_coef: 0.1}
critic: {kind: head}
optimizer: {lr: 1.0e-4}
checkpoint: {every_steps: 10}
eval: {before_training: true, every_steps: 12}
