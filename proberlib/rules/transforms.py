"""Decoding a body before it is judged."""

from __future__ import annotations

from collections.abc import Container
from contextlib import suppress

from proberlib.errors import CheckFailed
from proberlib.rules import strict_json
from proberlib.traffic.chunks import BadFraming, dechunk

MAX_INFLATED_BYTES = 64 << 20


def transformed(head: bytes, body: bytes, directives: Container[str]) -> bytes:
    """Dechunk, gunzip and sort in that order, wherever the directives stand. Raises CheckFailed."""
    for name, transform in ("dechunk", _dechunk), ("gunzip", _gunzip), ("json_sort", _json_sort):
        if name in directives:
            try:
                body = transform(head.lower(), body)
            except (ValueError, BadFraming) as error:
                raise CheckFailed(f"{name}: {error}") from None
    return body


def _dechunk(head: bytes, body: bytes) -> bytes:
    if not (b"transfer-encoding:" in head and b"chunked" in head):
        raise ValueError("the response does not say Transfer-Encoding: chunked")
    return dechunk(body)


def _gunzip(head: bytes, body: bytes) -> bytes:
    import zlib

    if not (b"content-encoding:" in head and (b"gzip" in head or b"deflate" in head)):
        raise ValueError("the response does not say Content-Encoding: gzip or deflate")
    problem = "the body is not gzip, zlib or deflate data, or it is damaged"
    # A gzip or zlib header first; servers also send "deflate" with none.
    for window in (zlib.MAX_WBITS | 32, -zlib.MAX_WBITS):
        stream = zlib.decompressobj(window)
        with suppress(zlib.error):
            inflated = stream.decompress(body, MAX_INFLATED_BYTES + 1)
            if len(inflated) > MAX_INFLATED_BYTES:
                raise ValueError(f"the body inflates to more than {MAX_INFLATED_BYTES >> 20} MiB")
            if stream.eof:
                return inflated
            problem = "the compressed stream is cut short"
    if b"chunked" in head:
        problem += " (is dechunk missing?)"
    raise ValueError(problem)


def _json_sort(_: bytes, body: bytes) -> bytes:
    return strict_json.canonical(body)
