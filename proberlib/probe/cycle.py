"""Finds the members of ngx_cycle_t by their shape, since their offsets move with version and build flags."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from proberlib.probe.memory import Memory, require

_WORDS = 80
# Three arrays and two lists in the cycle each point back at its pool, this many words apart.
_ANCHOR_GAPS = [5, 5, 15, 7]


class Cycle(NamedTuple):
    address: int
    pool: int
    free_connections: int
    free_connection_count: int
    zone_list: int
    connection_count: int
    connections: int
    read_events: int
    write_events: int


def locate(memory: Memory) -> Cycle:
    address = memory.word(memory.nginx["ngx_cycle"])
    words = memory.words(address, _WORDS)
    pool = words[1]
    anchors = [index for index in range(2, _WORDS) if words[index] == pool][:5]
    require([b - a for a, b in pairwise(anchors)] == _ANCHOR_GAPS, "five references to the pool in ngx_cycle")
    listening, zones = anchors[0] - 4, anchors[4] - 6
    require(listening >= 11 and zones + 11 < _WORDS, "room for the connection members in ngx_cycle")
    return Cycle(
        address,
        pool,
        free_connections=words[listening - 9],
        free_connection_count=words[listening - 8],
        zone_list=address + 8 * zones,
        connection_count=words[zones + 7],
        connections=words[zones + 9],
        read_events=words[zones + 10],
        write_events=words[zones + 11],
    )
