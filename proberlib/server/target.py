"""What an oracle needs to know of a server: where to send, where to read, and how long to wait."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from proberlib.probe import gauges, procfs
from proberlib.probe.in_worker import ProbeSource
from proberlib.probe.link import RunnerLink
from proberlib.probe.snapshot import Detail, NoSnapshot, OutsideSource, Snapshot
from proberlib.settings import Settings
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.dial import fetch
from proberlib.traffic.request import Response

LOOPBACK = "127.0.0.1"


class Patience(NamedTuple):
    """How long to wait for a server."""

    scale: int = 1
    """The factor for every wait."""
    request_seconds: float = 2.0
    probe_attempts: int = 3

    @classmethod
    def of(cls, settings: Settings) -> Patience:
        return cls(settings.scale, settings.probe_timeout, settings.probe_attempts)


class Target:
    """Any nginx, as a check sees it. One that this process booted is an `OwnServer`.

    With a `master`, we or our runner booted it, and all of it is read from outside. Without, only its probe is known.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        patience: Patience,
        outside: OutsideSource | None = None,
        *,
        master: Callable[[], int] | None = None,
        prefix: str | None = None,
        error_log: str | None = None,
        has_probe: bool = True,
        before_reload: Callable[[], object] = lambda: None,
    ) -> None:
        self.endpoint = endpoint
        self.endpoints: Sequence[Endpoint] = ()
        """One for each listener of its conf, in order, if we know the conf."""
        self.outside = outside if master else None
        self.prefix = prefix
        self.has_probe = has_probe
        self.scale = patience.scale
        self.timeout = patience.request_seconds * patience.scale
        self.probe = ProbeSource(endpoint, self.timeout, outside, attempts=patience.probe_attempts, any_status=True)
        self.expected_in_log: list[str] = []
        self.accepted_causes: Sequence[str] = ()
        """Patterns that every hunt on this server accepts."""
        self.before_reload = before_reload
        self._master = master
        self._workers: dict[tuple[int, ...], list[int]] = {}
        """The last answer of `workers`, by the pids of the master and its children at that time."""
        self._error_log = f"{prefix}/logs/error.log" if prefix else error_log

    @classmethod
    def at(cls, host: str, port: int | None, settings: Settings) -> Target:
        """The runner's server if that is what listens there, or if there is no `port`."""
        link = RunnerLink.of(settings)
        found = link.call("describe", host=host, port=port) if link else None
        if link is None or found is None:
            error_log = settings.error_log or (settings.prefix and f"{settings.prefix}/logs/error.log")
            return cls(Endpoint(host, port or 0), Patience.of(settings), link, error_log=error_log)
        return cls(
            Endpoint(host, found["port"], found["tls"]),
            Patience(found["scale"], settings.probe_timeout, settings.probe_attempts),
            link,
            master=lambda: int(link.call("master")),
            prefix=found["prefix"],
            has_probe=found["has_probe"],
            before_reload=lambda: link.call("before_reload"),
        )

    def master(self) -> int:
        if self._master:
            return self._master()
        return self.probe.snapshot(["ppid"]).number("ppid")

    def workers(self) -> list[int]:
        """Their pids. It takes a snapshot only if a process has come or gone since the last call."""
        master = self.master()
        family: tuple[int, ...] = ()
        with suppress(procfs.Gone):
            family = (master, *procfs.children(master))
        if not family or family not in self._workers:
            self._workers = {family: [worker.pid for worker in self.snapshot(["pid"]).workers]}
        return list(self._workers[family])

    def get(self, path: str) -> Response:
        return fetch(self.endpoint, path, self.timeout)

    def snapshot(self, names: Sequence[str] | None, detail: Detail = "numbers") -> Snapshot:
        """From outside, unless a name is one that only the module's own probe knows."""
        if not self.outside:
            return self.probe.snapshot(names, detail)
        if not all(map(gauges.find, names or ())):
            with suppress(NoSnapshot):
                return self.probe.snapshot(names, detail)
        return self.outside.snapshot(names, detail)

    def log_path(self, pid: int) -> str:
        """Failing all else, the process's stderr, which nginx points at its error log."""
        return self._error_log or f"/proc/{pid}/fd/2"
