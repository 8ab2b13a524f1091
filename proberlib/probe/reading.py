"""What a reader of one section hands back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from proberlib.probe.gauges import Value
from proberlib.probe.snapshot import Item


class Reading(NamedTuple):
    values: Mapping[str, Value]
    items: Iterable[Item] | Mapping[Item, int] = ()
    """Empty unless an inventory was asked for."""
