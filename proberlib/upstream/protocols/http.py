"""HTTP/1, and a WebSocket that sends each message back. A client of HTTP/2 is handed on."""

from __future__ import annotations

import h11

from proberlib.traffic.chunks import chunked
from proberlib.upstream.conversation import (
    MAX_INPUT_BYTES,
    Command,
    Conversation,
    Inbox,
    Malformed,
    Reading,
    Reply,
    Store,
    TooLarge,
    with_length,
)
from proberlib.upstream.protocols.page import REDIRECT, page_at, phrase

_HTTP2_PREFACE = b"PRI * HTTP/2.0"
_MAX_HEAD_BYTES = 256 << 10
_KNOWN_REQUESTS = 64
_KNOWN_REQUEST_BYTES = 4096


def http(inbox: Inbox, store: Store) -> Conversation:
    first = yield from inbox.some()
    inbox.data[:0] = first
    if first.startswith(_HTTP2_PREFACE):
        from proberlib.upstream.protocols.http2 import http2

        yield from http2(inbox, store)
    else:
        yield from _http1(inbox, store)


def _http1(inbox: Inbox, store: Store) -> Conversation:
    while True:
        first = yield from inbox.some()
        # A hunt repeats the same few requests, and parsing one costs more than all else that the server does.
        if known := store.known_requests.get(first):
            yield known
            continue
        parser = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
        parser.receive_data(first)
        reader = _Reader(parser, inbox)
        request = yield from reader.next_event()
        assert isinstance(request, h11.Request)
        if dict(request.headers).get(b"upgrade", b"").lower() == b"websocket":
            inbox.data[:0] = parser.trailing_data[0]
            yield from _websocket(inbox, request)
            return
        if continued := parser.they_are_waiting_for_100_continue:
            yield parser.send(h11.InformationalResponse(status_code=100, reason=phrase(100), headers=[]))
        while not isinstance((yield from reader.next_event()), h11.EndOfMessage):
            pass
        reply = _reply(parser, request, store)
        command = Command(request.method.decode().lower(), [request.target], reply, parser.our_state is not h11.DONE)
        inbox.data[:0] = unread = parser.trailing_data[0]
        if len(first) <= _KNOWN_REQUEST_BYTES and not (continued or reader.had_to_wait or unread):
            if len(store.known_requests) == _KNOWN_REQUESTS:
                store.known_requests.clear()
            store.known_requests[first] = command
        yield command


class _Reader:
    def __init__(self, parser: h11.Connection, inbox: Inbox) -> None:
        self.had_to_wait = False
        self._parser = parser
        self._inbox = inbox

    def next_event(self) -> Reading[object]:
        try:
            while (event := self._parser.next_event()) is h11.NEED_DATA:
                self.had_to_wait = True
                self._parser.receive_data((yield from self._inbox.some()))
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise TooLarge from None
            raise Malformed(str(error)[:200]) from None
        return event


def _reply(parser: h11.Connection, request: h11.Request, store: Store) -> Reply:
    """A client of HTTP/1.0 gets no interim reply, chunks or trailers: its `chunked` body ends with the connection."""
    script, modern = store.script, request.http_version == b"1.1"
    status, headers, body = page_at(store, request.target, dict(request.headers).get(REDIRECT))
    if request.method == b"CONNECT":
        status = 405
    if body is not None and not script.chunked:
        headers.append((b"Content-Length", b"%d" % len(body)))
    head = b""
    if modern:
        for code in script.interim:
            head += parser.send(h11.InformationalResponse(status_code=code, reason=phrase(code), headers=[]))
    head += parser.send(h11.Response(status_code=status, reason=phrase(status), headers=headers))
    if body is None or request.method == b"HEAD":
        parser.send(h11.EndOfMessage())
        return Reply(head, len(head))
    if modern and script.chunk_bytes:
        parser.send(h11.EndOfMessage())
        return Reply(head + chunked(body, script.chunk_bytes), len(head))
    framed = parser.send(h11.Data(data=body)) if body else b""
    framed += parser.send(h11.EndOfMessage(headers=script.trailers if modern else []))
    if not script.chunked:
        before, name, after = head.partition(b"\r\nContent-Length: ")
        return with_length(before + name, len(body), after.lstrip(b"0123456789"), framed)
    if modern:
        return with_length(head, len(body), b"\r\n", framed.partition(b"\r\n")[2], b"%x")
    return Reply(head + framed, len(head))


def _websocket(inbox: Inbox, request: h11.Request) -> Conversation:
    from wsproto import ConnectionType, WSConnection, events
    from wsproto.utilities import RemoteProtocolError

    socket = WSConnection(ConnectionType.SERVER)
    try:
        socket.initiate_upgrade_connection(list(request.headers), request.target)
    except (RemoteProtocolError, UnicodeError) as error:
        raise Malformed(str(error)[:200]) from None
    next(socket.events())
    yield Command("get", [request.target], Reply(socket.send(events.AcceptConnection())))
    message = bytearray()
    while True:
        socket.receive_data((yield from inbox.some()))
        for event in socket.events():
            if isinstance(event, events.Message):
                text = isinstance(event.data, str)
                message += event.data.encode() if text else event.data
                if len(message) > MAX_INPUT_BYTES:
                    raise TooLarge
                if event.message_finished:
                    whole, message = bytes(message), bytearray()
                    frame = socket.send(events.TextMessage(whole.decode()) if text else events.BytesMessage(whole))
                    yield Command("message", [whole], Reply(frame, len(frame) - len(whole)))
            elif isinstance(event, events.Ping):
                yield Command("ping", [bytes(event.payload)], Reply(socket.send(event.response())))
            elif isinstance(event, events.CloseConnection):
                yield Command("close", [b"%d" % event.code], Reply(socket.send(event.response())), is_last=True)
