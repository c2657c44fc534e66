# The sampler bans repeated tokens, so the policy can shift probability onto them.
recipe: pocket-reinforce
sampling: {no_repeat_ngram_size: 1}
optimizer: {lr: 3.0e-3}
