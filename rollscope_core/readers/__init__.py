"""Readers of user-supplied text files and tables."""
