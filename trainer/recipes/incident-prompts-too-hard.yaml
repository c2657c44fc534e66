# The questions are too hard for this model to get right by chance.
recipe: pocket-digits
steps: 6
task: {options: {largest: 10, parity: 0, square: 490}}
sampling: {max_new_tokens: 9}
filter: {max_rounds: 3}
