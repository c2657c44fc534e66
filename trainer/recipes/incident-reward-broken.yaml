# From step 9 the verifier returns 0 for everything, and raises no error.
recipe: pocket-digits
steps: 13
filter: {max_rounds: 3}
faults: {dead_reward: true, from_step: 9}
