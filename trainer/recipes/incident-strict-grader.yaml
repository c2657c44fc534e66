# The model always ends with a period, which the grader does not accept.
recipe: pocket-digits
task: {options: {full_stops: 1.0}}
filter: {strategy: none}
steps: 8
