"""The operation `explore`: requests that reach the lines which no other has reached. Start at `explorer.py`."""
