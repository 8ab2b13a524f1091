"""A block's requests, byte for byte as Test::Nginx would send them, and the statuses that it expects."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from proberlib.suites.block import Block, Skip, Value, as_number
from proberlib.suites.layout import stream_ports
from proberlib.traffic.exchange import Exchange, Expected, Piece
from proberlib.traffic.request import NO_STATUS, SESSION_STATUS
from proberlib.traffic.request_head import pipelined_heads

ANY_STATUS = frozenset([NO_STATUS, *range(100, 1000)])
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
    else:
        found = []
    if not found or block.has("stream_request") or block.has("stream_response"):
        found += [_session(block, port) for port in stream_ports(block).values()]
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
    )


def _raw(block: Block) -> Exchange:
    delay = block.number("raw_request_middle_delay")
    pieces: list[Piece] = []
    for value in block.values("raw_request"):
        pieces.append(_piece(block, "raw_request", value, delay if pieces else 0.0))
    first, *pipelined = (head.request.method for head in pipelined_heads(b"".join(piece.data for piece in pieces)))
    later = (Expected(ANY_STATUS, method) for method in pipelined)
    return _exchange(block, pieces, Expected(_statuses(block, 0), first), *later)


def _pipelined(block: Block) -> Exchange:
    requests = block.values("pipelined_requests")
    built = [
        _request(block, n, one, b"keep-alive" if n < len(requests) - 1 else b"close") for n, one in enumerate(requests)
    ]
    data = b"".join(piece.data for pieces, _ in built for piece in pieces)
    return _exchange(block, [Piece(data)], *(expected for _, expected in built))


def _session(block: Block, port: int) -> Exchange:
    has_answer = block.text("stream_response").strip() or block.has("stream_response_like")
    must_answer = has_answer and not block.has("abort")
    statuses = frozenset([SESSION_STATUS] if must_answer else [SESSION_STATUS, NO_STATUS])
    exchange = _exchange(block, [Piece(block.text("stream_request"))], Expected(statuses))
    return exchange._replace(stream_port=port)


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
    host = b"" if re.search(rb"(?im)^host:", headers) else b"Host: %s\r\n" % block.setting("server_name")
    head = b"%s %s %s\r\n%sConnection: %s\r\n%s\r\n" % (method, url, version, host, connection, headers)

    # A cut stays where it was in the request line, or in the body.
    cuts = [max(0, end - start) for end in accumulate(len(piece.data) for piece in pieces[:-1])]
    cuts = [0, *(cut if cut <= len(line) else cut - len(line) - 1 + len(head) for cut in cuts), len(head + body)]
    sent = [piece._replace(data=(head + body)[a:b]) for piece, (a, b) in zip(pieces, pairwise(cuts), strict=True)]
    return sent, Expected(_statuses(block, index), os.fsdecode(method))


def _for_request(block: Block, section: str, index: int) -> bytes:
    """An array has a value for each request. Any other value serves them all."""
    value = block.value(section)
    if isinstance(value, list):
        value = value[index] if index < len(value) else None
    return block.expanded(value or b"", section)


def _headers(block: Block, index: int) -> bytes:
    lines = [line.removesuffix(b"\r") for line in _for_request(block, "more_headers", index).split(b"\n")]
    fields = [line.partition(b":") for line in lines if line.strip() and not line.lstrip().startswith(b"#")]
    return b"".join(b"%s: %s\r\n" % (name, value.lstrip()) for name, _, value in fields)


def _statuses(block: Block, index: int) -> frozenset[int]:
    if block.has("ignore_response") or block.has("http09"):
        return ANY_STATUS
    if block.has("error_code_like"):
        return _statuses_like(os.fsdecode(_for_request(block, "error_code_like", index)).strip())
    if not block.has("error_code"):
        return frozenset([200, NO_STATUS] if block.has("abort") else [200])
    code = os.fsdecode(_for_request(block, "error_code", index)).strip()
    if not re.fullmatch("([1-9][0-9][0-9])?", code):
        raise Skip(f"its `error_code` is {code[:40]!r}, which is not a status")
    return frozenset([int(code or NO_STATUS)])


def _statuses_like(pattern: str) -> frozenset[int]:
    import regex

    try:
        # Perl writes a qr// as (?^FLAGS:...).
        compiled = regex.compile(pattern.replace("(?^", "(?"))
        return frozenset(n for n in ANY_STATUS if compiled.search("" if n == NO_STATUS else str(n), timeout=1))
    except (regex.error, TimeoutError) as error:
        raise Skip(f"its `error_code_like` cannot be used: {error}") from None
