"""What a hunt asks of the server. Flags, a conf and a test suite all come down to these."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from proberlib.errors import UsageError
from proberlib.hunting.findings import ConfPlace
from proberlib.server.target import Target
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.exchange import Exchange
from proberlib.traffic.request import Request
from proberlib.traffic.request_file import RequestFile

# A request that was "held" got no answer from a healthy worker. One that goes "alone" is never mixed with others.
Seen = Literal["served", "refused", "held", "alone"]


class Shape(NamedTuple):
    """What --host, --header, --method and --body ask of the requests. None leaves it to the operation."""

    host: str | None = None
    headers: tuple[tuple[str, str], ...] = ()
    method: str | None = None
    body: bytes | None = None

    def for_path(self, path: str) -> Request:
        """A body makes it a POST, unless a method is named. Raises UsageError."""
        method = self.method if self.method is not None else "GET" if self.body is None else "POST"
        return Request.checked(path, method, self.headers, self.body or b"", self.host)

    def applied_to(self, request: Request) -> Request:
        """A request that was given whole keeps its method and body."""
        if not (self.host or self.headers):
            return request
        ours = self.for_path("/")
        kept = tuple((name, value) for name, value in request.headers if ours.header(name) is None)
        return request._replace(host=ours.host or request.host, headers=kept + ours.headers, raw=None)


UNSHAPED = Shape()


@dataclass(frozen=True)
class Workload:
    """A path, for which each operation builds its own requests, or else requests that are given whole."""

    name: str
    """What reports show as the `path`."""
    path: str
    requests: tuple[Request, ...] = ()
    """One operation sends all of these, in order."""
    expected: frozenset[int] = frozenset()
    """Error statuses that are meant here, beside those of --expect-status."""
    endpoint: Endpoint | None = None
    """None for the server's main listener."""
    is_guessed: bool = False
    """The user did not ask for it, so an error status here is no reason to doubt the hunt."""
    shape: Shape = UNSHAPED
    exchanges: tuple[Exchange, ...] = ()
    """If given, the operation `request` replays these exactly, and `requests` serve the other operations."""
    listener: int | None = None
    """In place of `endpoint`: which of the conf's listeners, since their ports differ from boot to boot."""
    places: tuple[ConfPlace, ...] = ()
    """Those that its requests pass, in order."""
    seen: Seen | None = None
    """How a first request fared, if it was derived from the conf or taken from a log."""
    parts: tuple[Workload, ...] = ()
    """If given, this is a mix of those workloads, and has no requests of its own."""

    @classmethod
    def of_path(cls, path: str, *, is_guessed: bool = False, shape: Shape = UNSHAPED) -> Workload:
        if not (path.startswith("/") or is_guessed):
            raise UsageError(f"a path starts with a slash, unlike {path!r}")
        shape.for_path(path)
        return cls(path, path, is_guessed=is_guessed, shape=shape)

    @classmethod
    def of_logged(cls, request: Request, shape: Shape) -> Workload:
        """A log has no bodies, so a POST gets the one that the operation `post` sends."""
        method = None if request.method in ("GET", "POST") else request.method
        shape = shape._replace(host=shape.host or request.host, method=shape.method or method)
        name = f"{f'{method} ' if method else ''}{request.host or ''}{request.path}"
        return cls(name, request.path, is_guessed=True, shape=shape, seen="served")

    def endpoint_on(self, target: Target) -> Endpoint:
        return self.endpoint or (target.endpoint if self.listener is None else target.endpoints[self.listener])

    def shaped(self) -> Request:
        """The request for the path."""
        return self.shape.for_path(self.path)


def from_flags(
    paths: Sequence[str], sequences: Sequence[Sequence[RequestFile]], shape: Shape = UNSHAPED
) -> list[Workload]:
    """Each sequence of files is one operation. Without a path, the other operations go where the requests do."""
    given = [
        Workload(
            ",".join(file.name for file in files),
            files[0].request.path,
            tuple(shape.applied_to(file.request) for file in files),
        )
        for files in sequences
    ]
    if paths or not given:
        return [*(Workload.of_path(path, shape=shape) for path in dict.fromkeys(paths or ["/"])), *given]
    hosts = {request.path: request.host for workload in given for request in workload.requests}
    guessed = [Workload.of_path(path, is_guessed=True, shape=shape._replace(host=host)) for path, host in hosts.items()]
    return [*guessed, *given]
