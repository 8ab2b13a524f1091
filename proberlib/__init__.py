"""Prove that nginx and its modules give back what they take."""
