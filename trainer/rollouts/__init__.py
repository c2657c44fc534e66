"""Collecting a step's rollouts: prompts, generation, rewards, filters."""
