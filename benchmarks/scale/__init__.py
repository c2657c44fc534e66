"""The workbench and the store at the size of real runs, on generated data."""
