# An entropy bonus moves probability to tokens that top-k never draws, so a k1 penalty on what is
# sampled misses it.
recipe: pocket-grpo
steps: 32
warmup: {steps: 14}
sampling: {top_k: 5, max_new_tokens: 16}
advantage: {std: group}
kl: {coef: 3, placement: score, estimator: k1}
loss: {entropy_coef: 0.3}
