"""Rule files: parse and run."""
