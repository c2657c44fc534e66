"""Hugging Face models as policy, reference and critic."""
