"""Learning from a batch: log-probabilities, advantages, updates."""
