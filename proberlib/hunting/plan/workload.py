"""What a hunt asks of the server. Flags, a conf, an access log and a suite's block all come down to workloads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.server.target import Target
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.exchange import Exchange
from proberlib.traffic.request import Request
from proberlib.traffic.request_file import RequestFile
from proberlib.verdict.findings import ConfPlace

_USUAL_BODY = b"field=" + b"x" * 1018


class Seen(Enum):
    """How a first request fared, for a workload that was derived from the conf or taken from a log."""

    SERVED = auto()
    REFUSED = auto()
    HELD = auto()
    """A healthy worker kept the client waiting."""
    ALONE = auto()
    """It gets trials of its own, and is never mixed with others."""


class Base(NamedTuple):
    """What --host, --header, --method and --body ask of the requests. None leaves it to the operation."""

    host: str | None = None
    headers: tuple[tuple[str, str], ...] = ()
    method: str | None = None
    body: bytes | None = None

    def for_path(self, path: str) -> Request:
        """A body makes it a POST, unless a method is named. Raises UsageError."""
        method = self.method
        if method is None:
            method = "GET" if self.body is None else "POST"
        return Request.checked(path, method, self.headers, self.body or b"", self.host)

    def with_header(self, name: str, value: str) -> Base:
        return self._replace(headers=(*self.headers, (name, value)))

    def applied_to(self, request: Request) -> Request:
        """A request that was given whole keeps its method and body."""
        if not (self.host or self.headers):
            return request
        ours = self.for_path("/")
        kept = tuple((name, value) for name, value in request.headers if ours.header(name) is None)
        return request._replace(host=ours.host or request.host, headers=kept + ours.headers, raw=None)


PLAIN_BASE = Base()


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    name: str
    """What reports show as the `path`."""
    expected: frozenset[int] = frozenset()
    """Error statuses that are meant here, beside those of --expect-status."""
    expects_script_errors: bool = False
    endpoint: Endpoint | None = None
    """None for the server's main listener."""
    listener: int | None = None
    """In place of `endpoint`: which of the conf's listeners, since their ports differ from boot to boot."""
    has_http2_off: bool = False
    """Its server does not speak HTTP/2, though another on that listener does."""
    is_guessed: bool = False
    """The user did not ask for it, so an error status here is no reason to doubt the hunt."""
    seen: Seen | None = None
    places: tuple[ConfPlace, ...] = ()
    """Those that its requests pass, in order."""
    places_on_failure: tuple[ConfPlace, ...] = ()
    """The further ones that they pass if the upstream closes without a reply."""
    likeness: str = ""
    """Equal for workloads whose locations have the same directives."""
    server_likeness: str = ""
    """The same, of the directives that their servers have outside the locations."""

    @property
    @abstractmethod
    def requests(self) -> tuple[Request, ...]:
        """What one operation sends, in order, unless the operation makes a request of its own."""

    @abstractmethod
    def with_default_host(self, host: str | None) -> Workload:
        """The same, with that host for each request that names none."""

    def endpoint_on(self, target: Target) -> Endpoint:
        if self.endpoint:
            return self.endpoint
        if self.listener is None:
            return target.endpoint
        if self.has_http2_off:
            return target.endpoints[self.listener].preferring("http1")
        return target.endpoints[self.listener]


@dataclass(frozen=True, kw_only=True)
class PathWorkload(Workload):
    """A path, for which each operation builds its own requests."""

    path: str
    base: Base = PLAIN_BASE

    @classmethod
    def of_path(cls, path: str, base: Base = PLAIN_BASE) -> PathWorkload:
        """Raises UsageError."""
        if not path.startswith("/"):
            raise UsageError(f"a path starts with a slash, unlike {path!r}")
        base.for_path(path)
        return cls(name=path, path=path, base=base)

    @classmethod
    def of_logged(cls, request: Request, base: Base) -> PathWorkload:
        """A log has no bodies, so a POST gets the one that the operation `post` sends."""
        name = f"{request.host or ''}{request.path}"
        base = base._replace(host=base.host or request.host)
        if request.method not in ("GET", "POST"):
            name = f"{request.method} {name}"
            base = base._replace(method=base.method or request.method)
        return cls(name=name, path=request.path, base=base, is_guessed=True, seen=Seen.SERVED)

    @property
    def requests(self) -> tuple[Request, ...]:
        return (self.base.for_path(self.path),)

    def with_body(self) -> Request:
        """A POST of 1 kB, unless the user gave a method or a body."""
        body = _USUAL_BODY if self.base.body is None else self.base.body
        return self.base._replace(body=body).for_path(self.path)

    def with_default_host(self, host: str | None) -> Workload:
        return replace(self, base=self.base._replace(host=self.base.host or host))


@dataclass(frozen=True, kw_only=True)
class RequestWorkload(Workload):
    """Requests that the user gave whole."""

    given: tuple[Request, ...]

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.given

    def with_default_host(self, host: str | None) -> Workload:
        return replace(self, given=tuple(request._replace(host=request.host or host) for request in self.given))


@dataclass(frozen=True, kw_only=True)
class BlockWorkload(RequestWorkload):
    """The operation `request` replays these exchanges byte for byte. The other operations send its requests."""

    exchanges: tuple[Exchange, ...]


def from_flags(paths: Sequence[str], sequences: Sequence[Sequence[RequestFile]], base: Base) -> list[Workload]:
    """Each sequence of files is one operation. Without a path, the other operations go where the requests do."""
    given = []
    for files in sequences:
        requests = tuple(base.applied_to(file.request) for file in files)
        given.append(RequestWorkload(name=",".join(file.name for file in files), given=requests))
    if paths:
        return [*(PathWorkload.of_path(path, base) for path in dict.fromkeys(paths)), *given]

    hosts = {request.path: request.host for workload in given for request in workload.requests}
    guessed = []
    for path, host in hosts.items():
        guessed.append(PathWorkload(name=path, path=path, base=base._replace(host=host), is_guessed=True))
    return [*guessed, *given]
