# Padding after the stop token is scored, and the policy learns to exploit the negative KL on it.
# Not every seed fails. Healthy baseline: faults.score_padding_after_eos=false.
recipe: sentiment-ppo
steps: 20
batch: {groups: 32}
sampling: {stop_tokens: [".", ","]}
kl: {coef: 0.5}
optimizer: {lr: 3.0e-4}
checkpoint: {every_steps: 1}
eval: {before_training: false, every_steps: null}
faults: {score_padding_after_eos: true}
