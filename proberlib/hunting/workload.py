"""What a hunt asks of the server. Flags, a conf and a test suite all come down to these."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from proberlib.errors import UsageError
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.request import build_request
from proberlib.traffic.request_file import RawRequest


@dataclass(frozen=True)
class Workload:
    """A path, for which each operation builds its own requests, or else requests that are given whole."""

    name: str
    """What reports show as the `path`."""
    path: str
    requests: tuple[bytes, ...] = ()
    """One operation sends all of these, in order."""
    expected: frozenset[int] = frozenset()
    """Error statuses that are meant here, beside those of --expect-status."""
    endpoint: Endpoint | None = None
    """None for the server's main listener."""
    is_guessed: bool = False
    """The user did not ask for it, so an error status here is no reason to doubt the hunt."""

    @classmethod
    def of_path(cls, path: str, *, is_guessed: bool = False) -> Workload:
        if not (path.startswith("/") or is_guessed):
            raise UsageError(f"a path starts with a slash, unlike {path!r}")
        build_request(path)
        return cls(path, path, is_guessed=is_guessed)


def from_flags(paths: Sequence[str], requests: Sequence[RawRequest]) -> list[Workload]:
    """Without a path, the other operations go where the requests do."""
    guessed = [] if paths else [request.target for request in requests]
    by_path = [Workload.of_path(path, is_guessed=bool(guessed)) for path in dict.fromkeys(paths or guessed or ["/"])]
    return [*by_path, *(Workload(request.name, request.target, (request.data,)) for request in requests)]
