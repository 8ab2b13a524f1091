"""Sets `on|off` directives in the minimal conf."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from proberlib.conf.tree import Conf


class Flag(NamedTuple):
    name: str
    value: str
    context: str
    """It is "location" or "http", like the flag of the command that could set it."""

    def __str__(self) -> str:
        return f"{self.name} {self.value}"


def set_flags(conf: Conf, flags: Sequence[Flag]) -> None:
    """The user's location is the last of the last server."""
    blocks = {"http": conf.blocks("http")[-1], "location": conf.blocks("http", "server", "location")[-1]}
    for flag in flags:
        blocks[flag.context].add(flag.name, flag.value, why="a flag that the user's conf leaves alone")
