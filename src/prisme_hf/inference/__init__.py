"""Loading a model, and the one engine that generates from it."""
