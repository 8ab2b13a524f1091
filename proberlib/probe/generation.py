"""Counts reloads. nginx keeps no such number, but each accepted reload moves the master's cycle."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import closing, suppress

from proberlib.errors import ProberError
from proberlib.probe import procfs
from proberlib.probe.gauges import Unavailable
from proberlib.probe.memory import Memory, Unreadable
from proberlib.probe.sections import unavailable

# The cycle alternates between two addresses, so looking only on demand would miss pairs of reloads.
# A master sleeps 100 ms in each reload, so looking this often misses none.
_POLL_SECONDS = 0.02


class GenerationCounter:
    """Watches whichever process `master` names, from now until `close`. The first load is generation 1."""

    def __init__(self, master: Callable[[], int]) -> None:
        self._master = master
        self._cycles: dict[int, list[int]] = {}
        self._pointers: dict[int, int] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="proberlib-generations", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._closed.is_set():
            with suppress(procfs.Gone, OSError, Unreadable, ProberError):
                self._observe(self._master())
            self._closed.wait(_POLL_SECONDS)

    def _observe(self, master: int) -> list[int]:
        with self._lock, closing(Memory(master)) as memory:
            if master not in self._pointers:
                # Until it has detached and logged its pid, a process may not have its first real cycle.
                if procfs.rest_mark(master) is None:
                    raise Unreadable("the master is still starting")
                self._pointers[master] = memory.nginx["ngx_cycle"]
            cycles = self._cycles.setdefault(master, [])
            cycle = memory.word(self._pointers[master])
            if not cycles or cycles[-1] != cycle:
                cycles.append(cycle)
            return list(cycles)

    def generation_of(self, pid: int, master: int) -> int | Unavailable:
        """A worker belongs to the latest generation whose cycle it holds."""
        try:
            cycles = self._observe(master)
            with closing(Memory(pid)) as memory:
                cycle = memory.word(self._pointers[master])
        except (PermissionError, Unreadable) as error:
            return unavailable(error, pid)
        matches = [number for number, address in enumerate(cycles, 1) if address == cycle]
        return matches[-1] if matches else Unavailable("the worker's cycle was never seen in its master")
