# The KL coefficient and the returns diverge. The value head cannot follow, and its loss dominates
# the gradient of the layers that it shares with the policy.
recipe: pocket-ppo
kl: {target: 0.01, horizon: 12}
