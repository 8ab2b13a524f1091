"""Finds the modules' filters, and tells which of them holds a reply back.

A filter holds back if it did not call the next one, or returned NGX_AGAIN of its own accord. It can also hand all
on and leave a `buffered` flag set, after which nginx does not end the request. Those flags have no fixed place, so we
note every bit of the connection, and of the request's flags, that a body filter's own code has set and nobody cleared.
"""

from __future__ import annotations

from dataclasses import dataclass

from proberlib.probe.image import image_of
from proberlib.probe.memory import Memory
from proberlib.trace.frames import function_of
from proberlib.trace.objects import Object
from proberlib.trace.tracee import Tracee, Trail
from proberlib.trace.unwind import Place

_NGX_AGAIN = 2**64 - 2
# A connection has its flags at 224 in a build with --with-compat, and at 232 if that knows QUIC.
_REQUEST_FLAG_BYTES, _CONNECTION_BYTES = 16, 240


def flags_of(memory: Memory, request: int, flags_at: int) -> int:
    """All the bits among which the `buffered` flags of a request and of its connection lie."""
    connection = memory.read(memory.word(request + 8), _CONNECTION_BYTES)
    return int.from_bytes(memory.read(request + flags_at, _REQUEST_FLAG_BYTES) + connection, "little")


@dataclass
class _Call:
    trail: Trail
    is_of_module: bool
    result_of_next: int | None = None
    """None unless it has called the next filter."""
    holds_back: bool = False
    flags_set: int = 0

    @property
    def is_for_the_body(self) -> bool:
        """A header filter sets many a flag for good."""
        return any(function_of(place) == "ngx_http_output_filter" for place in self.trail.places)


class FilterCalls:
    """Those for one request. `flags` is always what `flags_of` gives at that moment."""

    def __init__(self) -> None:
        self._running: list[_Call] = []
        self._last: dict[Object, _Call] = {}
        """The last call of each module, the latest last."""
        self._with_flags: list[_Call] = []
        self._flags = 0

    def enter(self, holder: Object, trail: Trail, flags: int) -> None:
        self._note_flags(flags)
        call = _Call(trail, holder.kind == "module")
        self._running.append(call)
        if call.is_of_module:
            self._last.pop(holder, None)
            self._last[holder] = call

    def leave(self, result: int, flags: int) -> None:
        self._note_flags(flags)
        call = self._running.pop()
        call.holds_back = call.result_of_next is None or (result == _NGX_AGAIN and call.result_of_next != _NGX_AGAIN)
        if self._running:
            self._running[-1].result_of_next = result

    def _note_flags(self, flags: int) -> None:
        """What has changed since the last time is the doing of the innermost filter."""
        if self._running and self._running[-1].is_of_module and (new := flags & ~self._flags):
            self._running[-1].flags_set |= new
            self._with_flags.append(self._running[-1])
        for call in self._with_flags:
            call.flags_set &= flags
        self._with_flags = [call for call in self._with_flags if call.flags_set]
        self._flags = flags

    def holding_back(self, *, is_end_put_off: bool) -> Trail | None:
        """A flag counts only if nginx was asked to end the request, and did not."""
        calls = [call for call in self._last.values() if call.holds_back]
        if is_end_put_off:
            calls += [call for call in self._with_flags if call.is_for_the_body]
        return calls[-1].trail if calls else None


def nginx_and_modules(process: Tracee) -> list[Object]:
    return [one for one in process.objects.by_path.values() if one.kind != "library"]


def filters_in(process: Tracee) -> set[Place]:
    """The filters of dynamic modules, and those that they hand on to.

    Each module keeps the address of the next filter in a variable that begins as zero, and nginx keeps the first. Other
    functions may be among these, but few of them take a request.
    """
    holders = nginx_and_modules(process)
    functions: dict[int, Place] = {}
    for holder in holders:
        image = image_of(holder.path)
        offsets = [start - image.first_address for start in image.function_starts()]
        functions |= {holder.start + offset: Place(holder, offset) for offset in offsets}
    found = set()
    for holder in holders:
        image = image_of(holder.path)
        variables = image.sections.get(".bss", range(0))
        words = process.memory.words(holder.start - image.first_address + variables.start, len(variables) // 8)
        for address in functions.keys() & words:
            if not (holder.is_executable and functions[address].object.is_executable):
                found.add(functions[address])
    return found
