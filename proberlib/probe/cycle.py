"""Finds the members of ngx_cycle_t by their shape, since their offsets move with version and build flags."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from proberlib.probe.memory import MAX_NODES, Memory, require

_WORDS = 80
# Three arrays and two lists in the cycle each point back at its pool, this many words apart.
_ANCHOR_GAPS = [5, 5, 15, 7]
# OpenResty's no-pool patch adds a word to every array.
_NO_POOL_GAPS = [6, 6, 16, 7]


class Cycle(NamedTuple):
    address: int
    pool: int
    free_connections: int
    free_connection_count: int
    modules: int
    module_count: int
    path_array: int
    open_file_list: int
    zone_list: int
    connection_count: int
    connections: int
    read_events: int
    write_events: int
    conf_file: int
    no_pool: bool


def pool_of(memory: Memory) -> int:
    return memory.word(memory.word(memory.nginx["ngx_cycle"]) + 8)


def locate(memory: Memory) -> Cycle:
    address = memory.word(memory.nginx["ngx_cycle"])
    words = memory.words(address, _WORDS)
    pool = words[1]
    anchors = [index for index in range(2, _WORDS) if words[index] == pool][:5]
    gaps = [b - a for a, b in pairwise(anchors)]
    require(gaps in (_ANCHOR_GAPS, _NO_POOL_GAPS), "five references to the pool in ngx_cycle")
    listening, zones = anchors[0] - 4, anchors[4] - 6
    require(listening >= 11 and zones + 11 < _WORDS, "room for the connection members in ngx_cycle")
    # nginx 1.19.2 put a word before `listening`. Until then, the one that is now a count was a pointer.
    free = listening - (8 if words[listening - 2] > MAX_NODES else 9)
    return Cycle(
        address,
        pool,
        free_connections=words[free],
        free_connection_count=words[free + 1],
        modules=words[free + 2],
        module_count=words[free + 3],
        path_array=address + 8 * (anchors[1] - 4),
        open_file_list=address + 8 * (anchors[3] - 6),
        zone_list=address + 8 * zones,
        connection_count=words[zones + 7],
        connections=words[zones + 9],
        read_events=words[zones + 10],
        write_events=words[zones + 11],
        conf_file=address + 8 * (zones + 13),
        no_pool=gaps == _NO_POOL_GAPS,
    )
