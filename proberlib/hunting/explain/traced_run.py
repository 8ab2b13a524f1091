"""Repeats an operation under the tracer. Every search for a stack, and the sweep of failed calls, does it this way."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence

from proberlib.errors import CheckFailed, ProberError
from proberlib.hunting.explain.lua_names import LuaNames
from proberlib.hunting.operations.base import DoesNotApply, Misbehaved, Operation
from proberlib.probe import procfs
from proberlib.trace.halts import Halts
from proberlib.trace.ledger import Ledger, Taking
from proberlib.trace.tracee import Watcher
from proberlib.trace.tracer import Tracer
from proberlib.waiting import wait_until

# For so many operations, each is awaited. Later on it does not matter if a taking is put down to the next one.
_AWAITED_OPS = 32
# Nothing piles up in one operation. A reload with many modules can use up the time limit alone, so it is exceeded.
_FEWEST_OPS = 2


class TracedRun:
    """The server is traced within its `with` block. `processes` holds "worker", "master" or both."""

    def __init__(
        self, operation: Operation, watchers: Sequence[Watcher] = (), processes: Collection[str] = ("worker", "master")
    ) -> None:
        self._operation = operation
        self._server = server = operation.target
        self._ledgers = [watcher for watcher in watchers if isinstance(watcher, Ledger)]
        self._deadline = time.monotonic() + operation.options.max_seconds * server.scale
        self.ops = 0
        self.has_misbehaved = False
        """Whether a client has seen a request stuck or a reply broken."""
        self.halts = Halts()
        workers = [worker.pid for worker in server.snapshot(["pid"]).workers if "worker" in processes]
        everyone = [LuaNames(server), *operation.watchers(), *watchers, self.halts]
        self._tracer = Tracer(server.master(), workers, everyone, watch_master="master" in processes)
        self.lock = self._tracer.lock
        """Hold it while you read the ledgers."""

    def __enter__(self) -> TracedRun:
        self._tracer.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._tracer.__exit__()

    def advance(self, count: int) -> bool:
        """Do at least that many operations, and let the server come to rest. False if no more can be done."""
        until = self.ops + count
        while self.ops < until:
            for ledger in self._ledgers:
                ledger.op = self.ops + 1
            if self.ops >= _FEWEST_OPS and time.monotonic() > self._deadline:
                return False
            done = perform_if_possible(self._operation, until - self.ops, self._note)
            if not done:
                return False
            self.ops += done
            # What a worker does after its reply belongs to the same operation.
            if self.ops < _AWAITED_OPS or self.ops >= until:
                wait_until(self._tracer.is_at_rest, self._server.timeout, interval=0.0001)
        return True

    def _note(self, _: Misbehaved) -> None:
        self.has_misbehaved = True

    def survivors(self) -> list[Taking]:
        """All that was taken and is still held."""
        return [taking for ledger in self._ledgers for taking in ledger.survivors()]


def perform_if_possible(operation: Operation, count: int, note: Callable[[Misbehaved], object] = id) -> int:
    """The number of operations done, or 0 if the server can do no more. The trial has already told of that."""
    try:
        return operation.perform(count)
    except Misbehaved as error:
        note(error)
        return 1
    except (ConnectionError, DoesNotApply):
        # A worker has died, and the master will start another.
        return 1 if procfs.is_alive(operation.target.master()) else 0
    except (OSError, CheckFailed, ProberError):
        return 0
