# A minimum length suppresses the stop token, so the policy can shift probability onto it.
recipe: pocket-reinforce
sampling: {min_new_tokens: 8}
