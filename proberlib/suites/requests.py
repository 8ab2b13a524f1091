"""A block's requests, byte for byte as Test::Nginx would send them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile

from proberlib.suites import expectations
from proberlib.suites.block import Block, Skip, Value, as_number
from proberlib.suites.expectations import ANY_STATUS
from proberlib.suites.layout import stream_ports
from proberlib.traffic.exchange import Exchange, Expected, Piece
from proberlib.traffic.request_head import pipelined_heads, split_head

_HEADER_SECTIONS = ("request_headers", "more_headers")
_COMMENTS = re.compile(rb"(?:\s*#[^\n]*\n)*\s*")


def exchanges(block: Block) -> list[Exchange]:
    """One for each connection, in order. Raises Skip."""
    if block.has("raw_request"):
        found = [_raw(block)]
    elif block.has("pipelined_requests"):
        found = [_pipelined(block)]
    elif block.has("request") and not _stands_for_sessions(block):
        requests = enumerate(block.values("request"))
        found = [_exchange(block, *_request(block, index, request, b"close")) for index, request in requests]
        if block.speaks_http2:
            found = [_over_http2(exchange) for exchange in found]
    else:
        found = []
    if not found or any(name.startswith(("stream_request", "stream_response")) for name in block.sections):
        found += [_session(block, suffix, port) for suffix, port in stream_ports(block).items()]
    if not (found and all(exchange.replies for exchange in found)):
        raise Skip("it has no request")
    return found


def _stands_for_sessions(block: Block) -> bool:
    """The stream variant adds a location /t, which talks to the stream servers in Lua. We talk to them ourselves."""
    request = block.value("request")
    is_usual = isinstance(request, bytes) and request.split() == [b"GET", b"/t"]
    is_own = re.search(rb"location\s[^{]*/t\b", block.text("config"))
    return bool(stream_ports(block)) and is_usual and not is_own


def _exchange(block: Block, pieces: Sequence[Piece], *replies: Expected) -> Exchange:
    return Exchange(
        tuple(pieces),
        replies,
        block.number("timeout"),
        may_give_up=block.has("abort") or block.has("ignore_response"),
        half_closes=block.has("shutdown"),
        goes_alone=bool(block.settings.get("has_own_helper")),
    )


def _over_http2(exchange: Exchange) -> Exchange:
    head, body = split_head(exchange.data)
    return exchange._replace(http2=head.request._replace(body=body))


def _raw(block: Block) -> Exchange:
    delay = block.number("raw_request_middle_delay")
    pieces: list[Piece] = []
    for value in block.values("raw_request"):
        pieces.append(_piece(block, "raw_request", value, delay if pieces else 0.0))
    first, *pipelined = (head.request.method for head in pipelined_heads(b"".join(piece.data for piece in pieces)))
    later = (Expected(ANY_STATUS, method) for method in pipelined)
    return _exchange(block, pieces, expectations.of_request(block, 0, first), *later)


def _pipelined(block: Block) -> Exchange:
    requests = block.values("pipelined_requests")
    built = [
        _request(block, n, one, b"keep-alive" if n < len(requests) - 1 else b"close") for n, one in enumerate(requests)
    ]
    data = b"".join(piece.data for pieces, _ in built for piece in pieces)
    return _exchange(block, [Piece(data)], *(expected for _, expected in built))


def _session(block: Block, suffix: str, port: int) -> Exchange:
    message = Piece(block.text(f"stream_request{suffix}"))
    return _exchange(block, [message], expectations.of_session(block))._replace(stream_port=port)


def _piece(block: Block, section: str, value: Value, delay: float = 0.0) -> Piece:
    if isinstance(value, dict):
        return _piece(block, section, value.get("value"), as_number(value.get("delay_before"), "delay_before"))
    return Piece(block.expanded(value, section), delay)


def _request(block: Block, index: int, value: Value, connection: bytes) -> tuple[list[Piece], Expected]:
    """`value` is `METHOD [URL [VERSION]]` and then the body, or an array of pieces of that."""
    if not isinstance(value, list):
        value = [value]
    pieces = [_piece(block, "request", one) for one in value]
    written = b"".join(piece.data for piece in pieces)
    start = comments.end() if (comments := _COMMENTS.match(written)) else 0
    line, _, body = written[start:].partition(b"\n")
    if not (words := line.split()):
        raise Skip("its request is empty")
    defaults = [b"GET", b"/", b"HTTP/1.1"]
    method, url, version = words[:3] + defaults[len(words) :]

    headers = _headers(block, index)
    if body and not re.search(rb"(?im)^(content-length:|transfer-encoding:.*chunked)", headers):
        body = body.strip()
        headers += b"Content-Length: %d\r\n" % len(body)
    if block.settings.get("uses_lwp"):
        headers = _as_lwp_sends(block, headers, method, body)
    headers = _with_default(headers, b"Connection", connection)
    headers = _with_default(headers, b"Host", block.setting("server_name"))
    head = b"%s %s %s\r\n%s\r\n" % (method, url, version, headers)

    # A cut stays where it was in the request line, or in the body.
    cuts = [max(0, end - start) for end in accumulate(len(piece.data) for piece in pieces[:-1])]
    cuts = [0, *(cut if cut <= len(line) else cut - len(line) - 1 + len(head) for cut in cuts), len(head + body)]
    sent = [piece._replace(data=(head + body)[a:b]) for piece, (a, b) in zip(pieces, pairwise(cuts), strict=True)]
    if block.has("chunked_body") and not body:
        sent += _chunks(block)
    return sent, expectations.of_request(block, index, os.fsdecode(method))


def _headers(block: Block, index: int) -> bytes:
    written = b"\n".join(block.expanded(block.for_request(name, index) or b"", name) for name in _HEADER_SECTIONS)
    lines = [line.removesuffix(b"\r") for line in written.split(b"\n")]
    fields = [line.partition(b":") for line in lines if line.strip() and not line.lstrip().startswith(b"#")]
    return b"".join(b"%s: %s\r\n" % (name, value.lstrip()) for name, _, value in fields)


def _with_default(headers: bytes, name: bytes, value: bytes) -> bytes:
    if re.search(rb"(?im)^%s:" % name, headers):
        return headers
    return b"%s: %s\r\n%s" % (name, value, headers)


def _as_lwp_sends(block: Block, headers: bytes, method: bytes, body: bytes) -> bytes:
    """With the headers that Test::Nginx::LWP adds."""
    if method in (b"POST", b"PUT") and not body:
        headers = _with_default(headers, b"Content-Type", b"text/plain")
        if block.has("chunked_body"):
            headers = _with_default(headers, b"Transfer-Encoding", b"chunked")
        else:
            headers = _with_default(headers, b"Content-Length", b"0")
    headers = _with_default(headers, b"User-Agent", b"Test::Nginx::LWP")
    return _with_default(headers, b"Host", b"localhost:%d" % block.port)


def _chunks(block: Block) -> list[Piece]:
    """LWP's `chunked_body`, which ends at the first empty piece."""
    pieces = []
    delay = block.number("start_chunk_delay")
    for value in [*takewhile(bool, block.values("chunked_body")), b""]:
        data = block.expanded(value, "chunked_body")
        pieces.append(Piece(b"%x\r\n%s\r\n" % (len(data), data), delay))
        delay = block.number("middle_chunk_delay")
    return pieces
