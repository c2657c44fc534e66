# Tokens are sampled at a high temperature and scored at temperature 1, so the policy lowers the
# probability of tokens that the sampler keeps drawing.
recipe: pocket-reinforce
steps: 20
sampling: {temperature: 3}
loss: {temperature: 1}
