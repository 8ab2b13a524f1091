"""The things that a hunt does over and over. A new one is a file here and a line in `catalogue.py`."""
