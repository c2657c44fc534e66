# PPO with a value head and a k1 penalty, on the tiny test model's review task.
recipe: pocket-grpo
batch: {groups: 32, group_size: 1}
advantage: {baseline: none, lam: 0.95, whiten: batch}
kl: {coef: 0.1, placement: reward, estimator: k1}
critic: {kind: head}
