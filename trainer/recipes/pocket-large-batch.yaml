# GRPO with 512 rollouts in each update, on questions that the tiny test model can only guess.
recipe: pocket-digits
steps: 8
task: {options: {largest: 0, full_stops: 0}}
warmup: {steps: 30}
batch: {groups: 128}
filter: {strategy: none}
optimizer: {lr: 3.0e-5}
