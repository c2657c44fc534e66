"""Verification of a response against its reference answer."""
