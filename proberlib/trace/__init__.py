"""Learns where a server that we started takes what it leaks, crashes or hangs, and makes its calls fail."""
