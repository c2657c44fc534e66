"""The SQL console, which runs users' read-only queries in a separate process."""
