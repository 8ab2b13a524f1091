"""A worker's pending timers."""

from __future__ import annotations

import math
from collections import Counter

from proberlib.probe.evidence import EvidenceKind, counted, handler_in_words
from proberlib.probe.memory import MAX_NODES, Memory, require
from proberlib.probe.readers.connections import EVENT_HANDLER
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item

EVENT_TIMER_NODE = 40
KINDS = {"timer": EvidenceKind(lambda item, n: f"{counted(n, 'timer')} with handler {handler_in_words(item.note)}")}


def timer_nodes(memory: Memory) -> set[int]:
    """Walk the red-black tree of timers. A worker that a watch reads may change that tree during the walk."""
    root, sentinel, insert = memory.words(memory.nginx["ngx_event_timer_rbtree"], 3)
    require(insert == memory.nginx["ngx_rbtree_insert_timer_value"], "the timer tree's insert function")
    nodes: set[int] = set()
    pending = [(root, 0)]
    while pending:
        node, neighbour = pending.pop()
        if node == sentinel or node in nodes:
            continue
        left, right, parent = memory.words(node + 8, 3)
        if not left:
            # A busy worker has deleted it since, and given its place to another.
            links = memory.words(neighbour + 8, 2) if neighbour else (0,)
            require(all(links) and node not in links, "a timer tree whose nodes are all in use")
            pending += [(link, neighbour) for link in links]
            continue
        nodes.add(node)
        require(len(nodes) < MAX_NODES, "a timer tree that ends")
        pending += [(left, node), (right, node)]
        # The tree was rotated since, which may have moved a part of it above this node.
        if neighbour not in (0, parent) and parent and node != memory.word(memory.nginx["ngx_event_timer_rbtree"]):
            require(node in memory.words(parent + 8, 2), "each timer to be its parent's child")
            pending.append((parent, node))
    return nodes


def read(process: Process) -> Reading:
    memory = process.memory
    nodes = timer_nodes(memory)
    if process.detail == "numbers":
        return Reading({"timers": len(nodes)})
    handlers = Counter(memory.word(node - EVENT_TIMER_NODE + EVENT_HANDLER) for node in nodes)
    items = Counter({Item("timer", "", memory.code_location(handler)): count for handler, count in handlers.items()})
    # A timer's key is the millisecond of the monotonic clock at which it is due.
    items.update(Item("due", str(math.ceil(memory.word(node) / 10) / 100)) for node in nodes)
    return Reading({"timers": len(nodes)}, items)
