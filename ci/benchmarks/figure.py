"""One row of the benchmark's table."""

from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    measured: str
    target: str
    met: bool | None
    """None for a figure that is only reported."""
