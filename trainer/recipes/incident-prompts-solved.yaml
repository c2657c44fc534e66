# Most questions are easy, and fail only because of a trailing period. Once that is unlearned they
# are all solved, and dynamic sampling needs more and more rounds.
recipe: pocket-digits
steps: 36
task: {options: {largest: 550, parity: 50}}
