"""Calls that a module must not make."""
