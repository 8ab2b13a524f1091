"""One file for each section of `probe/gauges.py`, loaded only when one of its gauges is wanted.

Each has `read(process) -> Reading`. One that lists what it counts also has `KINDS`, which says how to word that.
"""
