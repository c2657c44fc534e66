"""Writing a run directory without DuckDB: the spool of commits, the heartbeat and the lock."""
