"""Saving gradient spikes as they happen, and replaying and attributing updates."""
