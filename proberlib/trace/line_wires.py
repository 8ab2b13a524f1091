"""Learns which lines of a module run, with no rebuild.

Each statement gets a tripwire: a trap that is taken away for good when it is first hit. Code that has run once costs
nothing more, so every server of a hunt can be watched without being disturbed, and the count survives a crash. The
wires are laid as nginx loads the module, which is before it reads the module's directives.
"""

from __future__ import annotations

from proberlib.trace.frames import function_of
from proberlib.trace.line_counter import Count, Identity
from proberlib.trace.objects import Object
from proberlib.trace.tracee import Thread, Tracee, Watcher


class LineWires(Watcher):
    """Lays the wires of the lines that have not yet run, in each process of one server."""

    def __init__(self, counts: dict[Identity, Count]) -> None:
        self._counts = {identity.name: count for identity, count in counts.items()}
        self._offsets = {name: count.code_map.offsets() for name, count in self._counts.items() if count.code_map}
        self._wired: dict[Tracee, set[Object]] = {}

    def attach(self, process: Tracee) -> None:
        self._wired[process] = set()
        self._lay_wires(process)
        if process.is_master:
            process.hook_nginx({"ngx_add_module": self._adding_module})

    def _adding_module(self, thread: Thread) -> None:
        # Looking for the module's address makes us read the mappings again, which now hold its file.
        thread.process.objects.mapping_at(thread.registers.argument(2))
        self._lay_wires(thread.process)

    def _lay_wires(self, process: Tracee) -> None:
        for holder in process.objects.by_path.values():
            if holder.name in self._offsets and holder not in self._wired[process]:
                self._wired[process].add(holder)
                remaining = self._offsets[holder.name] - self._counts[holder.name].hit
                process.breakpoints.lay_wires(holder.start + offset for offset in remaining)

    def tripped(self, thread: Thread, address: int) -> None:
        holder = thread.process.objects.at(address)
        if holder is None or address - holder.start not in self._offsets.get(holder.name, ()):
            return
        count = self._counts[holder.name]
        count.hit.add(address - holder.start)
        if not count.has_served:
            count.has_served = _is_for_a_request(thread)

    def ended(self, process: Tracee) -> None:
        self._wired.pop(process, None)


def _is_for_a_request(thread: Thread) -> bool:
    """A stack that cannot be followed to its end, as from Lua's compiled code, gets the benefit of the doubt."""
    process = thread.process
    # This spares us a stack for each line that runs as the conf is read.
    event_flags = process.objects.nginx.addresses("ngx_event_flags").get("ngx_event_flags")
    if event_flags and not process.memory.word(event_flags):
        return False
    names = [function_of(place) or "" for place in thread.trail().places if place.object.is_executable]
    if "ngx_event_expire_timers" in names:
        # A request may have been delayed on its way to the module.
        return any(name.startswith("ngx_http_core_") for name in names)
    return "ngx_process_events_and_timers" in names or "main" not in names
