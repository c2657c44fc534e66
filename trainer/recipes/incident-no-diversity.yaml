# Sampling is greedy, so a prompt's rollouts are the same, right or wrong.
recipe: pocket-digits
steps: 5
sampling: {top_k: 1}
filter: {max_rounds: 3}
