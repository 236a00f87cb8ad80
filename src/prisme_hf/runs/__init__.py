"""A run from start to end: its folder, its stages in order, resuming, and its scores."""
