"""`prisme fit`: stages B to D on a user's model and data."""
