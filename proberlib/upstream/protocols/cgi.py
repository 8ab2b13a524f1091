"""FastCGI, SCGI and uwsgi: three ways to send CGI variables and a body, and to get a page back."""

from __future__ import annotations

import struct

from proberlib.syntax import as_text
from proberlib.upstream.conversation import (
    MAX_INPUT_BYTES,
    Command,
    Conversation,
    Inbox,
    Malformed,
    Reply,
    Store,
    TooLarge,
    size,
    with_length,
)
from proberlib.upstream.protocols.page import REDIRECT, page_at, phrase

_RECORD = struct.Struct(">BBHHBx")
_BEGIN_REQUEST, _END_REQUEST, _PARAMS, _STDIN, _STDOUT, _GET_VALUES, _GET_VALUES_RESULT = 1, 3, 4, 5, 6, 9, 10
_REDIRECT = b"HTTP_" + REDIRECT.upper().replace(b"-", b"_")
_KEEP_CONNECTION = 1
_MAX_RECORD_BYTES = 0xFFFF


def _command(store: Store, strings: list[bytes], status_prefix: bytes = b"Status:") -> Command:
    """`strings` are the variables' names and values in turn."""
    variables = dict(zip(strings[::2], strings[1::2], strict=False))
    method, target = variables.get(b"REQUEST_METHOD", b"GET"), variables.get(b"REQUEST_URI", b"/")
    status, headers, body = page_at(store, target, variables.get(_REDIRECT))
    head = b"%s %d %s\r\n" % (status_prefix, status, phrase(status)) + b"".join(b"%s: %s\r\n" % h for h in headers)
    if body is None or method == b"HEAD":
        reply = Reply(head + b"\r\n", len(head) + 2)
    else:
        reply = with_length(head + b"Content-Length: ", len(body), b"\r\n\r\n", body)
    return Command(as_text(method.lower()), [target], reply, is_last=True)


def _body_length(strings: list[bytes]) -> int:
    variables = dict(zip(strings[::2], strings[1::2], strict=False))
    return size(variables.get(b"CONTENT_LENGTH") or b"0", "CONTENT_LENGTH")


def scgi(inbox: Inbox, store: Store) -> Conversation:
    length = size((yield from inbox.line(b":")), "the head's length")
    strings = (yield from inbox.exactly(length + 1)).split(b"\0")
    yield from inbox.skip(_body_length(strings))
    yield _command(store, strings)


def uwsgi(inbox: Inbox, store: Store) -> Conversation:
    [length] = struct.unpack("<xHx", (yield from inbox.exactly(4)))
    packet = yield from inbox.exactly(length)
    strings, at = [], 0
    while at < length:
        end = at + 2 + int.from_bytes(packet[at : at + 2], "little")
        strings.append(packet[at + 2 : end])
        at = end
    yield from inbox.skip(_body_length(strings))
    yield _command(store, strings, b"HTTP/1.1")


def fastcgi(inbox: Inbox, store: Store) -> Conversation:
    keep, parameters = False, bytearray()
    while True:
        version, kind, request, length, padding = _RECORD.unpack((yield from inbox.exactly(_RECORD.size)))
        if version != 1:
            raise Malformed("not a FastCGI record")
        content = (yield from inbox.exactly(length + padding))[:length]
        if kind == _BEGIN_REQUEST:
            keep, parameters = bool(int.from_bytes(content[2:3], "big") & _KEEP_CONNECTION), bytearray()
        elif kind == _PARAMS:
            parameters += content
            if len(parameters) > MAX_INPUT_BYTES:
                raise TooLarge
        elif kind == _STDIN and not content:
            command = _command(store, _fastcgi_strings(bytes(parameters)))
            yield command._replace(reply=_in_records(command.reply, request), is_last=not keep)
        elif kind == _GET_VALUES:
            yield _record(_GET_VALUES_RESULT, 0, b"")


def _fastcgi_strings(data: bytes) -> list[bytes]:
    strings, at = [], 0
    while at < len(data):
        lengths = []
        for _ in ("name", "value"):
            # A length is one byte, or four with the top bit set.
            width = 4 if data[at : at + 1] >= b"\x80" else 1
            lengths.append(int.from_bytes(data[at : at + width], "big") & 0x7FFFFFFF)
            at += width
        for length in lengths:
            strings.append(data[at : at + length])
            at += length
    return strings


def _record(kind: int, request: int, content: bytes) -> bytes:
    return _RECORD.pack(1, kind, request, len(content), 0) + content


def _in_records(reply: Reply, request: int) -> Reply:
    def framed(output: bytes) -> bytes:
        pieces = [output[at : at + _MAX_RECORD_BYTES] for at in range(0, len(output), _MAX_RECORD_BYTES)]
        records = [_record(_STDOUT, request, piece) for piece in (*pieces, b"")]
        return b"".join(records) + _record(_END_REQUEST, request, bytes(8))

    lie = reply.with_length_off_by
    return Reply(framed(reply.data), reply.body_start + _RECORD.size, lie and (lambda delta: framed(lie(delta))))
