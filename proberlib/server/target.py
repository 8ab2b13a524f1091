"""What an oracle needs to know of a server: where to send, where to read, and how long to wait."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from proberlib.errors import UsageError
from proberlib.probe import gauges
from proberlib.probe.in_worker import ProbeSource
from proberlib.probe.link import RunnerLink
from proberlib.probe.snapshot import Detail, NoSnapshot, OutsideSource, Snapshot
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.request import Response, fetch
from proberlib.waiting import timeout_scale

LOOPBACK = "127.0.0.1"


def _positive_setting(name: str, default: int) -> float:
    text = os.environ.get(name) or str(default)
    if not re.fullmatch(r"[0-9]{0,6}\.?[0-9]{1,6}", text) or float(text) == 0:
        raise UsageError(f"{name} must be a number above 0, not {text!r}")
    return float(text)


class Target:
    """With a `master`, we started the server and read all of it from outside. Without, only its probe is known."""

    def __init__(
        self,
        endpoint: Endpoint,
        outside: OutsideSource | None = None,
        *,
        master: Callable[[], int] | None = None,
        prefix: str | None = None,
        has_probe: bool = True,
        scale: int | None = None,
        before_reload: Callable[[], object] = lambda: None,
    ) -> None:
        self.endpoint = endpoint
        self.outside = outside if master else None
        self.prefix = prefix
        self.has_probe = has_probe
        self.scale = scale or timeout_scale()
        self.timeout = _positive_setting("PROBER_PROBE_TIMEOUT", 2) * self.scale
        attempts = max(1, int(_positive_setting("PROBER_PROBE_ATTEMPTS", 3)))
        self.probe = ProbeSource(endpoint, self.timeout, outside, attempts=attempts, any_status=True)
        self.expected_in_log: list[str] = []
        self.before_reload = before_reload
        self._master = master

    @classmethod
    def at(cls, host: str, port: int | None) -> Target:
        """The runner's server if that is what listens there, or if there is no `port`."""
        link = RunnerLink.from_environment()
        found = link.call("describe", host=host, port=port) if link else None
        if link is None or found is None:
            return cls(Endpoint(host, port or 0), link)
        return cls(
            Endpoint(host, found["port"], found["tls"]),
            link,
            master=lambda: int(link.call("master")),
            prefix=found["prefix"],
            has_probe=found["has_probe"],
            scale=found["scale"],
            before_reload=lambda: link.call("before_reload"),
        )

    def master(self) -> int:
        return self._master() if self._master else self.probe.snapshot(["ppid"]).number("ppid")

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
        if self.prefix:
            return f"{self.prefix}/logs/error.log"
        prefix = os.environ.get("PROBER_PREFIX")
        return os.environ.get("PROBER_ERROR_LOG") or (f"{prefix}/logs/error.log" if prefix else f"/proc/{pid}/fd/2")
