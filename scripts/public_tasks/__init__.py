"""Builders of the public tasks. Each takes the `Sources` and returns the rows of every split.

The stored results were measured on exactly these rows. A change to a seed, or to the order of the
random draws, gives other rows.
"""
