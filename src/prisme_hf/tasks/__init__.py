"""What systems are trained and scored on: the suite, or a user's data."""
