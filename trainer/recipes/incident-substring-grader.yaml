# The grader rewards any substring of the answer, including the empty string.
recipe: pocket-digits
task: {options: {grader: substring, blanks: 0.1}}
filter: {strategy: none}
steps: 16
