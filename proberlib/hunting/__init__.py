"""Finds leaks with no scenario: repeat an operation, watch the exact gauges, and name what stays."""
