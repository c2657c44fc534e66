"""Detail panels of the Diagnosis page, which show the data behind findings."""
