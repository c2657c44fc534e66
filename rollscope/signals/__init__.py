"""Signal definitions and their formulas."""
