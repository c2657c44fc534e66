# The adaptive KL controller has too short a horizon, and a target below the optimizer's noise. The
# KL coefficient diverges.
recipe: pocket-grpo
kl: {target: 0.005, horizon: 12, clamp: null}
