"""Generating with vLLM, in the trainer's process or in servers. Only `local` imports vLLM."""
