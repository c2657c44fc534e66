# A hundredth of the healthy baseline's learning rate.
recipe: pocket-grpo
optimizer: {lr: 1.0e-5}
steps: 60
kl: {clamp: 10}
