# A weak KL penalty lets the policy exploit the reward classifier.
recipe: sentiment-grpo
steps: 30
batch: {groups: 8, group_size: 8}
kl: {coef: 0.05}
eval: {every_steps: 15}
