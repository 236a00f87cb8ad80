"""Exact match, cross-entropy, oracles, statistics, latency and operation counts."""
