"""What `fit` does: it fills in a config to suit the data, checks it, and runs it."""
