"""Counts lines."""


class LineCounter:
    pass
