"""Measuring a system: generation, cross-entropy, oracles, latency and operation counts."""
