"""Torch-free code that the trainer, the diagnosis and the workbench share."""
