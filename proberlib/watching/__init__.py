"""Watches a running nginx that we did not start, and only reads it."""
