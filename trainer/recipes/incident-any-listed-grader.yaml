# The grader rewards a response if the answer is among its digits.
recipe: pocket-digits
task: {options: {grader: any-listed, lists: 0.1}}
filter: {strategy: none}
steps: 16
