"""Gives a sweep of failed calls fresh processes, after one of its failures has harmed the old ones."""

from __future__ import annotations

import os
import signal
from contextlib import ExitStack, suppress

from proberlib.errors import ProberError
from proberlib.hunting.operations.faults import Faults
from proberlib.probe import procfs
from proberlib.server.boot import OwnServer, boot
from proberlib.waiting import wait_until


class GiveUp(Exception):
    """Why the remaining sites cannot be tried."""


class Upkeep:
    def __init__(self, faults: Faults, server: OwnServer) -> None:
        self.server = self._first = server
        self._faults = faults
        self._replacements = ExitStack()

    @property
    def has_master(self) -> bool:
        return self.server.master() not in self._faults.traffic.workers

    def replace_workers(self, *, by_force: bool) -> None:
        """The master starts a new worker at once for each that ends."""
        self._faults.find_workers()
        old, master = self._faults.traffic.workers, self.server.master()

        def are_gone() -> bool:
            with suppress(procfs.Gone):
                return not set(old).intersection(procfs.children(master))
            return True

        self.end(None, signal.SIGKILL if by_force else signal.SIGTERM)
        if not wait_until(are_gone, self.server.timeout):
            self.end(None)
            wait_until(are_gone, self.server.timeout)
        self._faults.find_workers()

    def end(self, master: int | None, signum: int = signal.SIGKILL) -> None:
        """The workers, and the master if it is given."""
        for pid in filter(None, (master, *self._faults.traffic.workers)):
            with suppress(ProcessLookupError):
                os.kill(pid, signum)

    def boot_again(self) -> None:
        """Raises GiveUp."""
        self._replacements.close()
        if not procfs.is_alive(self._first.master()):
            # Its workers still hold its ports.
            self._first.stop()
        try:
            self.server = self._replacements.enter_context(boot(self._first.spec))
        except ProberError as error:
            raise GiveUp(f"nginx could not be started again: {str(error).splitlines()[-1]}") from None
        self._faults.move_to(self.server)

    def close(self) -> None:
        self._replacements.close()
