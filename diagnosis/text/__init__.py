"""Analyses of the model's text: its answers, its behaviors, and which of them are rewarded."""
