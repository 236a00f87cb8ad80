"""Cards, and publishing."""
