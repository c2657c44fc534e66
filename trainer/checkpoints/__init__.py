"""Saving, finding, restoring and pruning checkpoints."""
