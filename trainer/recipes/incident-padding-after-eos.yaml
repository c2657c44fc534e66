# Padding after the stop token is scored. The policy pushes its probability down, which changes
# nothing that is sampled, and collects the negative KL.
recipe: pocket-reinforce
faults: {score_padding_after_eos: true}
