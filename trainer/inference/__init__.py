"""Inference engines: transformers and vLLM."""
