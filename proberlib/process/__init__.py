"""Bounded runs: spawn, limit, sweep, and say how it ended. Knows nothing of nginx."""
