"""Snapshots through `GET /__probe`, completed from outside where that is possible."""

from __future__ import annotations

import re
from collections.abc import Sequence

from proberlib.probe import document, gauges
from proberlib.probe.gauges import Unavailable
from proberlib.probe.snapshot import Detail, NoSnapshot, OutsideSource, ProcessSnapshot, Snapshot
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.dial import fetch
from proberlib.traffic.request import Response

_NEEDS_RUNNER = "it is read from outside nginx, which needs `proberlib run` or `proberlib.Server.start`"


class ProbeSource:
    """`attempts` covers refused connections and bad documents. A timeout is never tried again."""

    def __init__(
        self,
        endpoint: Endpoint,
        timeout: float,
        outside: OutsideSource | None = None,
        *,
        uri: str = document.PROBE_URI,
        attempts: int = 1,
        any_status: bool = False,
    ) -> None:
        self._endpoint = endpoint
        self._timeout = timeout
        self._outside = outside
        self._uri = uri
        self._attempts = attempts
        self._any_status = any_status

    def ask(self) -> tuple[Response, ProcessSnapshot]:
        """The response and the document in it, with nothing added."""
        for _ in range(self._attempts):
            try:
                response = fetch(self._endpoint, self._uri, self._timeout)
                if response.status == 200 or (self._any_status and b'"pid"' in response.body):
                    return response, document.parse(response.body)
                problem = f"status {response.status}" if response.raw else "closed without an answer"
            except TimeoutError:
                problem = f"no answer within {self._timeout:g} s"
                break
            except (OSError, NoSnapshot) as error:
                problem = str(error)
        raise NoSnapshot(f"GET {self._uri} on {self._endpoint}: {problem}")

    def snapshot(self, names: Sequence[str] | None = None, detail: Detail = "numbers") -> Snapshot:
        """A module's document describes the one worker that answered; the stub brings in all of them."""
        _, answer = self.ask()
        if self._outside and document.is_stub(answer):
            return Snapshot(self._outside.snapshot(names, detail, answer.pid).processes, answer.pid)

        wanted = [gauge.path for gauge in gauges.OUTSIDE_ONLY] if names is None else names
        extra = [name for name in wanted if gauges.is_outside_only(name) and name not in answer.values]
        if self._outside is None:
            answer = answer._replace(values={**answer.values, **dict.fromkeys(extra, Unavailable(_NEEDS_RUNNER))})
        elif extra or detail != "numbers":
            seen = _find(self._outside.snapshot(names, detail, answer.pid), answer.pid)
            values = {**answer.values, **{name: seen.get(name) for name in extra}}
            answer = answer._replace(values=values, inventory=seen.inventory)
        return Snapshot([answer])

    def whole_response(self) -> bytes:
        """The raw response that a probe module gives, or would give if the stub stands in for one."""
        response, answer = self.ask()
        if not (self._outside and document.is_stub(answer)):
            return response.raw
        snapshot = self._outside.snapshot([gauge.path for gauge in gauges.CLASSIC], worker=answer.pid)
        body = document.render(_find(snapshot, answer.pid)).encode()
        head = re.sub(rb"(?im)^content-length:[^\r]*", b"Content-Length: %d" % len(body), response.head or b"")
        return head + b"\r\n\r\n" + body


def _find(snapshot: Snapshot, pid: int) -> ProcessSnapshot:
    for process in snapshot.processes:
        if process.pid == pid:
            return process
    raise NoSnapshot(f"worker {pid} answered the probe and then exited")
