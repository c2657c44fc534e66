# A2C is PPO with RMSprop, one epoch, lambda 1 and no value clip. On a batch of five with no
# gradient clipping it is unstable: the policy soon repeats a few tokens.
recipe: sentiment-ppo
steps: 60
batch: {groups: 5, epochs: 1}
advantage: {lam: 1}
kl: {coef: 0.05}
loss: {value_clip: .inf, value_coef: 1}
optimizer: {name: rmsprop, lr: 7.0e-4, alpha: 0.99, eps: 1.0e-5, max_grad_norm: null}
eval: {every_steps: 30}
