"""Every shape. Those of replies, clients and the server are here, and those of requests in `request_shapes.py`."""

from __future__ import annotations

import difflib
from collections.abc import Collection

from proberlib.conf import varied
from proberlib.errors import UsageError
from proberlib.hunting.variety import pages, request_shapes
from proberlib.hunting.variety.pages import ServedPage
from proberlib.hunting.variety.shape import Manner, Shape
from proberlib.traffic.http2_mishaps import MALFORMATIONS, StreamStage
from proberlib.upstream.script import Fault

_KB, _MB = 1 << 10, 1 << 20
# More than a narrow connection holds, whether or not it is compressed.
_TOO_MUCH_AT_ONCE = ServedPage("html", pages.prose, 200 * _KB)
LONG_REPLY = ServedPage("html", pages.prose, 1536 * _KB, chunk_bytes=32)


def _html(size: int = 3000, status: int = 200, *headers: tuple[str, str]) -> ServedPage:
    return ServedPage("html", pages.html, size, status, headers)


def _spoiled(action: str, then: str | None = None, *, chunk_bytes: int = 0) -> ServedPage:
    fault = Fault("*", None, action, after="half-body", then=then, pieces=3, ms=0)
    return ServedPage("html", pages.html, 20 * _KB, chunk_bytes=chunk_bytes, fault=fault)


_REPLIES = {
    "empty": _html(0),
    "one-byte": _html(1),
    # nginx reads an upstream in buffers of 4 or 8 kB, and a file in buffers of 32 kB.
    **{f"{size}k": _html(size * _KB) for size in (4, 8, 32, 64)},
    "megabytes": _html(2 * _MB + 1),
    "one-line": ServedPage("html", pages.one_line, 40 * _KB),
    "incompressible": ServedPage("html", pages.noise, 128 * _KB),
    "json": ServedPage("json", pages.in_json, 50),
    "xml": ServedPage("xml", pages.in_xml, 50),
    "xml-malformed": ServedPage("xml", pages.half_of_xml, 50),
    "css": ServedPage("css", pages.style, 50),
    "text": ServedPage("txt", pages.prose, 3000),
    "binary": ServedPage("bin", pages.noise, 3000),
    "image": ServedPage("png", pages.image),
    "image-malformed": ServedPage("png", pages.half_of_image),
    "chunked": ServedPage("html", pages.html, 20 * _KB, chunk_bytes=700, headers=(("Vary", "Accept"),)),
    "chunked-empty": ServedPage("html", pages.html, 0, chunk_bytes=1, headers=(("Vary", "Accept"),)),
    "unbuffered": ServedPage("html", pages.prose, 100 * _KB, chunk_bytes=3000, headers=(("X-Accel-Buffering", "no"),)),
    "compressed": ServedPage("html", pages.compressed_html, 20 * _KB, headers=(("Content-Encoding", "gzip"),)),
    "cacheable": _html(3000, 200, ("Cache-Control", "max-age=3600"), ("ETag", '"v1"'), ("Vary", "Accept-Encoding")),
    "cookies": _html(3000, 200, ("Set-Cookie", "a=1; Path=/; HttpOnly"), ("Set-Cookie", "b"), ("X-Empty", "")),
    "empty-type": _html(3000, 200, ("Content-Type", "")),
    "long-head": _html(3000, 200, *((f"X-Header-{number}", "v" * 50) for number in range(50))),
    "head-too-long": _html(3000, 200, ("X-Long", "v" * 20 * _KB)),
    "204": _html(0, 204),
    "206": _html(100, 206, ("Content-Range", "bytes 0-99/3000")),
    "304": _html(0, 304, ("ETag", '"v1"')),
    "redirect": _html(100, 302, ("Location", "/elsewhere?a=1")),
    "401": _html(100, 401, ("WWW-Authenticate", 'Basic realm="a"')),
    "404": _html(3000, 404),
    "500": _html(3000, 500),
    "503-empty": _html(0, 503, ("Retry-After", "1")),
    "in-pieces": _spoiled("drip"),
    "cut": _spoiled("truncate", "close"),
    "cut-chunked": _spoiled("truncate", "reset", chunk_bytes=700),
    "stalls": _spoiled("truncate", "stall"),
}
REPLIES = (
    *(Shape(f"reply-{name}", page=page) for name, page in _REPLIES.items()),
    Shape("reply-large-head-only", "HEAD", page=_TOO_MUCH_AT_ONCE),
    Shape("reply-large-ranges", headers=(("Range", "bytes=100-70000,150000-"),), page=_TOO_MUCH_AT_ONCE),
    Shape("reply-large-uncompressed", without=("Accept-Encoding",), page=_TOO_MUCH_AT_ONCE),
)

CLIENTS = (
    Shape("slow-reader", manner=Manner.READS_SLOWLY, page=_TOO_MUCH_AT_ONCE, protocol="http1"),
    Shape("stops-reading", manner=Manner.STOPS_READING, page=_TOO_MUCH_AT_ONCE, protocol="http1"),
    Shape("leaves-in-reply", manner=Manner.LEAVES_IN_REPLY, page=_TOO_MUCH_AT_ONCE, protocol="http1"),
    Shape("resets-in-reply", manner=Manner.RESETS_IN_REPLY, page=_TOO_MUCH_AT_ONCE, protocol="http1"),
    Shape("half-close", manner=Manner.HALF_CLOSES, protocol="http1"),
    Shape("crowd", manner=Manner.COMES_IN_A_CROWD),
    Shape("http2-slow-reader", manner=Manner.READS_SLOWLY, page=_html(64 * _KB), protocol="http2"),
    Shape("http2-streams", manner=Manner.OPENS_STREAMS, protocol="http2"),
    *(
        Shape(
            f"http2-reset-{one.value}",
            sends_own_body=one.needs_body,
            manner=Manner.RESETS_STREAM,
            protocol="http2",
            stage=one,
        )
        for one in StreamStage
    ),
    *(Shape(f"http2-{one.name}", manner=Manner.MALFORMED, protocol="http2", malformation=one) for one in MALFORMATIONS),
)

SERVER = (
    Shape("subrequest", route=varied.SUBREQUEST),
    Shape("subrequest-in-memory", route=varied.SUBREQUEST_IN_MEMORY),
    Shape("subrequest-for-auth", route=varied.AUTH_SUBREQUEST),
    Shape("internal-redirect", route=varied.REDIRECT),
    Shape("internal-redirect-with-body", route=varied.REDIRECT, sends_own_body=True),
    Shape("error-page", route=varied.ERROR_PAGE),
    Shape("logs-reopened", manner=Manner.AFTER_LOGS_REOPEN),
    Shape("files-touched", manner=Manner.AFTER_FILES_CHANGE),
)

LONG = (
    # Before 1.27.1 nginx's own gzip filter grows in this way, and nearly every conf has it on.
    Shape(
        "long-reply",
        headers=(("Accept-Encoding", "br, zstd"),),
        manner=Manner.TAKES_LONG_REPLY,
        page=LONG_REPLY,
        protocol="http1",
    ),
    # Just under the default `client_max_body_size`.
    Shape("long-upload", body=pages.html(960 * _KB), manner=Manner.SENDS_LONG_UPLOAD, protocol="http1"),
)

SHAPES = {
    shape.name: shape
    for shape in (
        request_shapes.PLAIN,
        *request_shapes.METHODS,
        *request_shapes.RANGES,
        *request_shapes.CONDITIONS,
        *request_shapes.HEADERS,
        *request_shapes.PATHS,
        *request_shapes.REJECTED,
        *request_shapes.BODIES,
        *request_shapes.OVER_HTTP2,
        *request_shapes.CHANGING_METHODS,
        *REPLIES,
        *CLIENTS,
        *SERVER,
        *LONG,
    )
}


def choose(named: Collection[str]) -> list[Shape]:
    """Those that --shape asks for, or else all. Raises UsageError."""
    for name in named:
        if name not in SHAPES:
            alike = difflib.get_close_matches(name, SHAPES) or SHAPES
            raise UsageError(f"no shape {name!r}; there are {', '.join(alike)}")
    return [shape for name, shape in SHAPES.items() if not named or name in named]
