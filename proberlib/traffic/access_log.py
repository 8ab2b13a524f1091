"""Takes requests from an access log, and chooses a varied few."""

from __future__ import annotations

import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from proberlib.errors import UsageError
from proberlib.traffic.log_lines import request_in
from proberlib.traffic.request import Request

MOST_REQUESTS = 100
MOST_BYTES = 64 << 20
_MAX_LINE_BYTES = 64 << 10


class Logged(NamedTuple):
    requests: list[Request]
    notes: list[str]
    """What was left out."""


def read_access_log(path: Path) -> Logged:
    """Up to MOST_REQUESTS different requests: one of each kind first, the commonest kinds first."""
    seen: Counter[Request] = Counter()
    unread = size = 0
    for line in _lines(path):
        if (size := size + len(line)) > MOST_BYTES:
            break
        request = request_in(line.decode(errors="surrogateescape").strip("\ufeff \t\r\n"))
        if request is not None:
            seen[request] += 1
        elif line.strip():
            unread += 1

    notes = []
    if size > MOST_BYTES:
        notes.append(f"only its first {MOST_BYTES >> 20} MiB were read")
    if unread:
        notes.append(f"{unread} of its lines hold no request")
    if len(seen) > MOST_REQUESTS:
        notes.append(f"{MOST_REQUESTS} of its {len(seen)} different requests were chosen")
    if not seen:
        hint = 'a line needs "$request", or the method and then the URI, and the file must be UTF-8'
        raise UsageError("; ".join([f"{path} has no request to send", *notes, hint]))
    return Logged(_varied(seen)[:MOST_REQUESTS], [f"{path}: {note}" for note in notes])


def _lines(path: Path) -> Iterator[bytes]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            while line := file.readline(_MAX_LINE_BYTES):
                yield from line.splitlines(keepends=True)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _varied(seen: Counter[Request]) -> list[Request]:
    """Requests of one kind differ only in numbers, query values or a file's name, and likely run the same code."""
    kinds: dict[tuple[str | None, ...], list[Request]] = {}
    weights: Counter[tuple[str | None, ...]] = Counter()
    for request, count in seen.most_common():
        path, _, query = request.path.partition("?")
        pattern = re.sub(r"[^/]*\d[^/.]*|[^/]+(?=\.\w+$)", "*", path[:200])
        kind = request.method, request.host, pattern, re.sub("=[^&]*", "", query)
        kinds.setdefault(kind, []).append(request)
        weights[kind] += count
    turns = zip_longest(*(kinds[kind][:MOST_REQUESTS] for kind, _ in weights.most_common(MOST_REQUESTS)))
    return [request for request in chain.from_iterable(turns) if request]
