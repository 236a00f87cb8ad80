"""A study from start to end. `fit` and `run` are two ways to fill in its config."""
