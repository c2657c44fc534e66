# Minibatches of 511 leave one of the 512 rollouts to an update of its own.
recipe: pocket-large-batch
batch: {minibatch_size: 511}
