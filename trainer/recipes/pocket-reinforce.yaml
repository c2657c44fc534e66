# REINFORCE with no baseline on scores that are all negative, so that every sampled token is
# pushed down. That cancels out as long as the policy itself drew the tokens.
recipe: pocket-grpo
reward: {bias: -2}
advantage: {baseline: none}
kl: {coef: 0.1, placement: reward, estimator: k1}
