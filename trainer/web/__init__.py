"""HTTP between the trainer and its servers."""
