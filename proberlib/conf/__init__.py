"""One parsed tree of an nginx conf, and the edits that make a copy of it safe to boot."""
