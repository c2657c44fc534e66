# The search task of search-grpo, with a value head and GAE in place of group baselines.
recipe: search-grpo
batch: {groups: 32, group_size: 1}
advantage: {baseline: none, std: none, whiten: batch}
kl: {coef: 0.01, placement: reward, estimator: k1, clamp: null}
loss: {value_coef: 0.1}
critic: {kind: head, head_init: zero}
