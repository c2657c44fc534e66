# In step 12 one rollout gets a reward of 200, while the others lie between -1 and 1.
recipe: pocket-grpo
steps: 16
faults: {outlier_reward: 200, from_step: 12}
kl: {clamp: null}
