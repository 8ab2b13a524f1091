"""Snapshots of a running nginx, from outside or from its own probe. Only reads."""
