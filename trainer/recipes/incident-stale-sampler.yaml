# The sampler never gets the new weights, so the policy drifts away from what is being sampled.
recipe: pocket-reinforce
faults: {frozen_sampler: true}
