# The length limit truncates every turn before it can search or answer.
recipe: pocket-search
steps: 6
sampling: {max_new_tokens: 1}
