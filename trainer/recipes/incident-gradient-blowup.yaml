# The adaptive KL controller has an unreachable target and too short a horizon. The KL coefficient
# and the returns diverge, and the value loss dominates the shared layers' gradient. Healthy
# baseline: kl.horizon=10000.
recipe: sentiment-ppo
steps: 24
model: {train_layers: 1}
batch: {groups: 16}
kl: {coef: 0.01, target: 0.5, horizon: 8}
loss: {value_coef: 1}
checkpoint: {every_steps: 2}
eval: {before_training: false, every_steps: null}
