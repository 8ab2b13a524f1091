"""Bounding memory with a cgroup v2 of the run's own."""

from __future__ import annotations

import errno
import itertools
import os
from contextlib import ExitStack, suppress

from proberlib.process.resident import placement
from proberlib.process.resident.mechanism import Mechanism
from proberlib.process.resident.placement import NoCgroup, read, write

_FOR_READ_ONLY = "give the container a writable cgroup, as `podman run --systemd=always` does, and run alone in it"


def remove(directory: str) -> None:
    """Raises OSError."""
    with suppress(OSError):
        write(directory, "cgroup.kill", 1)
    for subgroup in placement.subgroups(directory):
        remove(subgroup)
    placement.persist(lambda: os.rmdir(directory))


def _make_directory(parent: str) -> str:
    # A name that is taken was left by a dead run, or belongs to a live one in another pid namespace.
    names = (f"{parent}/{placement.PREFIX}{os.getpid()}-{number}" for number in itertools.count())
    while True:
        with suppress(FileExistsError):
            os.mkdir(directory := next(names))
            return directory


class Cgroup(Mechanism):
    # The kernel enforces the limit at once. This interval only decides how soon we notice its kill.
    interval = 0.1

    def __init__(self, limit: int, directory: str, note: str) -> None:
        super().__init__(f"{note} by the cgroup {directory}")
        self._limit = limit
        self._directory = directory

    @classmethod
    def create(cls, limit: int, may_move: bool, note: str) -> Cgroup:
        """Raises NoCgroup, and then leaves nothing behind."""
        try:
            with placement.exclusively(), ExitStack() as undo:
                undo.callback(placement.step_back)
                directory = _make_directory(placement.find_parent(may_move))
                undo.callback(remove, directory)
                cgroup = cls(limit, directory, note)
                cgroup._configure()
                cgroup._try_joining()
                undo.pop_all()
                return cgroup
        except OSError as error:
            cure = None
            if error.errno == errno.EROFS:
                cure = _FOR_READ_ONLY
            raise NoCgroup(f"{error.filename or 'cgroup v2'}: {error.strerror}", cure) from None

    def _configure(self) -> None:
        write(self._directory, "memory.max", self._limit)
        for name, value, risk in (
            ("memory.swap.max", 0, "swap is not bounded"),
            ("memory.oom.group", 1, "the kernel kills one process at a time"),
        ):
            try:
                write(self._directory, name, value)
            except FileNotFoundError:
                self.note = f"{self.note}; warning: there is no {name}, so {risk}"

    def _try_joining(self) -> None:
        """Try it for real, since the right to join a cgroup also depends on the one that is left."""
        pid = os.fork()
        if not pid:
            try:
                self.limit_this_process()
            except OSError as error:
                os._exit(error.errno or 1)
            os._exit(0)
        if failure := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            raise NoCgroup(f"cannot join {self._directory}: {os.strerror(failure)}")

    def describe(self) -> dict[str, object]:
        return {**super().describe(), "cgroup": os.fsencode(self._directory)}

    def limit_this_process(self) -> None:
        write(self._directory, "cgroup.procs", 0)

    def _kills(self) -> tuple[int | None, bool | None]:
        """The oom_kill count, and whether our limit caused it rather than one further up."""
        try:
            events = dict(line.split() for line in read(self._directory, "memory.events").splitlines())
            kills = int(events["oom_kill"])
            return kills, kills > 0 and int(events["oom"]) > 0
        except (OSError, KeyError, ValueError) as error:
            if not self.warnings:
                self.warnings.append(f"cannot read memory.events, so an OOM kill would go unreported: {error}")
            return None, None

    def exceeded(self, keepers: set[int]) -> bool:
        return bool(self._kills()[0])

    def report(self) -> dict[str, object]:
        kills, exceeded = self._kills()
        report = {"limit": self._limit, "mechanism": "cgroup", "exceeded": exceeded, "oom_kill": kills}
        # memory.peak came with Linux 5.19.
        with suppress(OSError):
            report["peak"] = int(read(self._directory, "memory.peak"))
        return report

    def release(self) -> None:
        try:
            remove(self._directory)
            with placement.exclusively():
                placement.step_back()
        except (OSError, NoCgroup) as error:
            self.warnings.append(f"cannot remove the run's cgroup: {error}")
