"""Ingestion of spool commits into run.duckdb."""
