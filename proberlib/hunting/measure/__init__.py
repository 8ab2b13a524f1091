"""Runs one trial: repeats an operation, reads the gauges undisturbed, and says what grew or went wrong."""
