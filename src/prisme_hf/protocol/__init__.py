"""The lock on test data."""
