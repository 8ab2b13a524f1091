"""Repeats an operation under the tracer, to give each finding a stack. A healthy hunt never imports this."""
