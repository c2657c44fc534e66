# Thirty times the healthy baseline's learning rate.
recipe: pocket-grpo
optimizer: {lr: 3.0e-2}
kl: {clamp: 10}
