"""Misuse of memory, inside pools too."""
