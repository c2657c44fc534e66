"""The views of a store, and the validation that a store contains no executable code."""
