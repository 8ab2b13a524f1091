"""The HTTP requests that a worker has not finished, and whether anything is set to wake each of them.

A request is the first thing in its own pool, so the heap leads to those of HTTP/1 and HTTP/2 alike.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from proberlib.probe import ngx_pool
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.readers import heap
from proberlib.probe.readers.timers import EVENT_TIMER_NODE, timer_nodes
from proberlib.probe.sections import Process

# In ngx_http_request_t, in words.
_CONNECTION, _READ_HANDLER = 1, 6
# This many words take in all of it, in any build. Its list of cleanups comes near the end.
ALL_WORDS = 224
# In ngx_event_t, the bit by which nginx holds a reply back on purpose, as `limit_rate` does.
_DELAYED = 1 << 12
_NO_DESCRIPTOR = 0xFFFFFFFF


class OpenRequest(NamedTuple):
    has_timer: bool
    """One of its own. nginx's timeouts on the client's connection do not count."""
    is_held_by_module: bool
    """A module has asked to be told when it ends, as one does that keeps a list of waiting clients."""

    @property
    def is_awaited(self) -> bool:
        return self.has_timer or self.is_held_by_module


def open_requests(pid: int, is_module_code: Callable[[int], bool]) -> list[OpenRequest]:
    """The worker must be at rest. Raises Unreadable, PermissionError and procfs.Gone."""
    process = Process(pid, "numbers")
    with closing(process.memory) as memory:
        timers = [node - EVENT_TIMER_NODE for node in timer_nodes(memory)]
        found = []
        for pool in heap.live_blocks(process).pool_blocks:
            if _begins_with_a_request(memory, pool):
                request = _Request(memory, pool)
                if request.has_client():
                    found.append(OpenRequest(request.has_timer(timers), any(map(is_module_code, request.handlers()))))
        return found


def _begins_with_a_request(memory: Memory, block: int) -> bool:
    return memory.read(block + ngx_pool.HEADER, 4) == b"HTTP"


def data_of_cleanups(memory: Memory, block: int) -> list[int]:
    """If that heap block begins a request's pool: what each of its cleanups would be given. Raises Unreadable."""
    if not _begins_with_a_request(memory, block):
        return []
    return [data for handler, data in ngx_pool.cleanups(memory, block) if handler and data]


class _Request:
    def __init__(self, memory: Memory, pool: int) -> None:
        self._memory = memory
        self._first_cleanup = ngx_pool.first_cleanup(memory, pool)
        self._words = memory.words(pool + ngx_pool.HEADER, ALL_WORDS)
        _, self._read_event, self._write_event, self._descriptor = memory.words(self._words[_CONNECTION], 4)
        self._blocks = [range(*block.whole) for block in ngx_pool.unchecked_blocks(memory, pool)]

    def has_client(self) -> bool:
        """Modules make up requests for their own background work, on a connection with no descriptor."""
        return self._descriptor & _NO_DESCRIPTOR != _NO_DESCRIPTOR

    def has_timer(self, events: Collection[int]) -> bool:
        for event in events:
            data, flags = self._memory.words(event, 2)
            if event in (self._read_event, self._write_event):
                if flags & _DELAYED:
                    return True
            elif self._holds(event) or self._holds(data) or data == self._words[_CONNECTION]:
                return True
        return False

    def handlers(self) -> Iterator[int]:
        """The functions that are called when its client leaves, or when it is freed."""
        yield self._words[_READ_HANDLER]
        # The request's own list of cleanups has no fixed place, but each entry begins with its handler.
        for first in (self._first_cleanup, *filter(self._holds, self._words)):
            with suppress(Unreadable):
                for _, (handler, _, following) in self._memory.chain(first, 3, next_index=2):
                    yield handler
                    if not self._holds(following):
                        break

    def _holds(self, address: int) -> bool:
        return any(address in block for block in self._blocks)
