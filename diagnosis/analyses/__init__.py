"""The analyses behind findings, shared by rules and pages. Each takes a run's `Evidence`."""
