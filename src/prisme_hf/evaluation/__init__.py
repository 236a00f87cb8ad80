"""Measuring a system: its answers and losses, oracles, intervals, operations and latency."""
