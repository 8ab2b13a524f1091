"""The test bed of a sweep: it traces the server, and renews the processes that a failure has harmed."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from proberlib.errors import ProberError
from proberlib.hunting.explain.traced_run import TracedRun
from proberlib.hunting.faults.damage import Damaged
from proberlib.hunting.faults.failing import Failing
from proberlib.hunting.faults.unwatched_tls import UnwatchedTls
from proberlib.hunting.servers import ServerSupply, signal_each
from proberlib.probe import procfs
from proberlib.trace.tracee import Watcher
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Incident


class GiveUp(Exception):
    """Why the remaining call sites cannot be tried."""

    def __init__(self, kind: DoubtKind, text: str) -> None:
        self.doubt = Doubt(kind, text)


class Bed:
    def __init__(self, supply: ServerSupply, failing: Failing) -> None:
        self._supply = supply
        self.failing = failing
        self.unwatched_tls = UnwatchedTls()
        self.is_harmed = False
        """Whether the processes must be renewed before the next call site is tried."""

    @property
    def has_master(self) -> bool:
        return self.failing.target.master() not in self.failing.traffic.workers

    @contextmanager
    def traced(self, *others: Watcher) -> Iterator[None]:
        options, watchers = self.failing.options, list(others)
        # With these flags, a call site need not have a module on its stack.
        if not (options.fail_in or options.fail_at):
            watchers.append(self.unwatched_tls)
        with TracedRun(self.failing, watchers):
            try:
                yield
            except Damaged as damage:
                self.is_harmed = True
                # A process that hangs would hold up whatever comes next.
                if damage.incident is Incident.HANG:
                    self._kill(master_too=damage.occurrence.process == "master")
                raise

    def _kill(self, *, master_too: bool) -> None:
        if master_too:
            signal_each([self.failing.target.master()], signal.SIGKILL)
        signal_each(self.failing.traffic.workers, signal.SIGKILL)

    def replace_workers(self) -> None:
        """Only where that undoes what the failures did. A harmed worker could hang or crash on its way out."""
        if self.has_master and not self.failing.in_master:
            self._supply.replace_workers(by_force=self.is_harmed)
            self.failing.find_workers()

    def renew(self, *, warm: bool = False) -> None:
        """Leave processes that no failure has touched, as far as the server has a way to. Raises GiveUp."""
        self.failing.aim_at(None)
        try:
            if self.has_master and procfs.is_alive(self.failing.target.master()):
                self.replace_workers()
            else:
                self._boot_again()
            # What renews a master is a reload that succeeds.
            if warm or self.failing.in_master:
                with self.traced():
                    self.failing.perform(1)
        except Damaged:
            # A zone may have been left in disorder.
            self._kill(master_too=True)
            self._boot_again()
        self.is_harmed = False

    def _boot_again(self) -> None:
        self._supply.can_quit = False
        try:
            server = self._supply.replace()
        except ProberError as error:
            reason = str(error).splitlines()[-1]
            raise GiveUp(DoubtKind.CUT_SHORT, f"nginx could not be started again: {reason}") from None
        self.failing.move_to(server)
