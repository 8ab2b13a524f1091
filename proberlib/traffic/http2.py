"""An HTTP/2 client on `h2`, which also lets its caller leave a stream unfinished or send what is not allowed."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes

from proberlib.traffic.client import CLOSE_SECONDS, Client, Cut, unless_broken
from proberlib.traffic.connection import DEFAULT_HOST
from proberlib.traffic.reading import TIMEOUTS_PER_RESPONSE
from proberlib.traffic.request import MAX_RESPONSE_BYTES, NO_REPLY, Request, Response, encoded

Fields = list[tuple[bytes, bytes]]

_ONLY_IN_HTTP1 = (b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade")
_FRAME_HEADER_BYTES = 9
_GOAWAY = 7
_REMEMBERED_STREAMS = 32
_LAST_STREAM = 2**31 - 1
_CONFIG = H2Configuration(
    validate_outbound_headers=False, normalize_outbound_headers=False, validate_inbound_headers=False
)


@dataclass
class Stream:
    number: int
    head: bytes = b""
    body: bytearray = field(default_factory=bytearray)
    is_over: bool = False
    is_whole: bool = False
    """Whether the server ended it in the proper way."""
    is_refused: bool = False
    """Whether the server has announced that it may not serve it, as with too many streams or too long a head."""
    unsent: bytes | None = None
    """The rest of a request that was left unfinished."""

    @property
    def response(self) -> Response:
        return Response(self.head + self.body)


class Http2Client(Client):
    def __init__(self, sock: socket.socket, timeout: float, host: str | None, scheme: str) -> None:
        super().__init__(sock, timeout, host)
        self._scheme = scheme.encode()
        self._h2 = H2Connection(_CONFIG)
        self._h2.initiate_connection()
        self._open: dict[int, Stream] = {}
        self._last = Stream(0)
        self._unparsed = bytearray()
        self._pings_due = 0
        self._is_broken = False
        self._takes_bodies = True

    def send(self, request: Request, *, keep_alive: bool = False, cut: Cut | None = None) -> None:
        if cut == "head":
            self._last = self.begin(request)
            data = self._h2.data_to_send()
            self._rest = data[-1:]
            self.write(data[:-1])
        else:
            body_bytes = len(request.content) // 2 if cut == "body" else None
            self._last = self.begin(request, body_bytes)
            self.flush()

    def send_fields(self, fields: Fields) -> None:
        """A request with no body, whose headers go exactly as they are given."""
        self._last = self.start(fields, ends=True)
        self.flush()

    def send_rest(self) -> None:
        super().send_rest()
        if self._last.unsent is not None:
            self._send_body(self._last, self._last.unsent, ends=True)
            self.flush()

    def receive(self, patience: float | None = None) -> Response:
        self.read_until(lambda: self._last.is_over, patience)
        return self.response

    @property
    def response(self) -> Response:
        return self._last.response

    @property
    def defect(self) -> str | None:
        if self._last.is_whole or self._last.is_refused:
            return None
        return "the reply's HTTP/2 stream ends early, or not at its Content-Length" if self._last.head else NO_REPLY

    def await_close(self) -> None:
        self.half_close()
        with suppress(OSError):
            self.read_until(lambda: False, CLOSE_SECONDS)

    def fields(self, request: Request) -> Fields:
        pseudo = {
            b":method": encoded(request.method),
            b":scheme": self._scheme,
            b":authority": encoded(request.host or self.host or DEFAULT_HOST),
            b":path": encoded(request.path),
        }
        lowered = ((name.lower(), value) for name, value in request.fields())
        return [*pseudo.items(), *((name, value) for name, value in lowered if name not in _ONLY_IN_HTTP1)]

    def start(self, fields: Fields, *, ends: bool) -> Stream:
        """Queue the headers of a new stream, exactly as they are given."""
        stream = Stream(self._h2.get_next_available_stream_id(), is_over=True)
        with suppress(H2Error):
            self._h2.send_headers(stream.number, fields, end_stream=ends)
            stream.is_over = self._is_broken
            self._open[stream.number] = stream
        return stream

    def begin(self, request: Request, body_bytes: int | None = None) -> Stream:
        """Queue a request. With `body_bytes`, only so much of its body goes, and the stream is left open."""
        body, is_whole = request.content, body_bytes is None
        stream = self.start(self.fields(request), ends=is_whole and not body)
        stream.unsent = None if is_whole else body[body_bytes:]
        self._send_body(stream, body[:body_bytes], ends=is_whole)
        return stream

    def _send_body(self, stream: Stream, body: bytes, *, ends: bool) -> None:
        def room() -> int:
            return min(self._h2.local_flow_control_window(stream.number), self._h2.max_outbound_frame_size)

        sent = 0
        with suppress(H2Error):
            while sent < len(body) and self.read_until(lambda: stream.is_over or room() > 0) and not stream.is_over:
                piece = body[sent : sent + room()]
                sent += len(piece)
                self._h2.send_data(stream.number, piece, end_stream=ends and sent == len(body))

    def cancel(self, stream: Stream) -> None:
        """Queue an RST_STREAM."""
        with suppress(H2Error):
            self._h2.reset_stream(stream.number, ErrorCodes.CANCEL)
        self._end(stream.number)

    def prepare_to_last(self) -> None:
        """nginx keeps a record of a connection's last streams. Name unused ones, so that it allocates it all now."""
        self.await_server()
        with suppress(H2Error):
            for index in range(min(_REMEMBERED_STREAMS, self.most_streams - 1)):
                self._h2.prioritize(_LAST_STREAM - 2 * index, weight=1)
        self.await_server()

    def refuse_bodies(self) -> None:
        """From now on, flow control stops each response after the first byte of its body."""
        self._takes_bodies = False
        self._h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1})

    def take_bodies(self, window: int) -> None:
        """From now on, flow control lets that many bytes of each response through at a time."""
        self._takes_bodies = True
        self._h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})

    @property
    def most_streams(self) -> int:
        return self._h2.remote_settings.max_concurrent_streams

    def await_server(self) -> None:
        """Return once the server has handled all that was queued, which it has when it answers a PING."""
        with suppress(H2Error):
            self._h2.ping(bytes(8))
            self._pings_due += 1
        self.read_until(lambda: not self._pings_due)

    def flush(self) -> None:
        if data := self._h2.data_to_send():
            self.write(data)

    def read_until(self, condition: Callable[[], object], patience: float | None = None) -> bool:
        """False if the connection ended first. Raises TimeoutError."""
        patience = patience or self.timeout
        deadline = time.monotonic() + TIMEOUTS_PER_RESPONSE * patience
        while not condition():
            if self._is_broken:
                return False
            if time.monotonic() > deadline:
                raise TimeoutError(f"the response was still arriving after {TIMEOUTS_PER_RESPONSE * patience:g} s")
            self.flush()
            self._read(patience)
        return True

    def _read(self, patience: float) -> None:
        self.sock.settimeout(patience)
        with unless_broken(), suppress(H2Error):
            if data := self.sock.recv(65536):
                self._unparsed += data
                for frame in self._frames():
                    self._take(frame)
                return
        self._is_broken, self.is_reusable = True, False
        for number in list(self._open):
            self._end(number)

    def _frames(self) -> Iterator[bytes]:
        while len(self._unparsed) >= (size := _FRAME_HEADER_BYTES + int.from_bytes(self._unparsed[:3], "big")):
            frame = bytes(self._unparsed[:size])
            del self._unparsed[:size]
            yield frame

    def _take(self, frame: bytes) -> None:
        if frame[3] != _GOAWAY:
            for event in self._h2.receive_data(frame):
                self._handle(event)
            return
        # h2 would refuse every later frame, but nginx sends GOAWAY before the responses that it still owes.
        self.is_reusable = False
        last_served = int.from_bytes(frame[_FRAME_HEADER_BYTES : _FRAME_HEADER_BYTES + 4], "big")
        for stream in list(self._open.values()):
            stream.is_refused = not stream.head
            if stream.number > last_served:
                self._end(stream.number)

    def _handle(self, event: events.Event) -> None:
        stream = self._open.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.PingAckReceived):
            self._pings_due -= 1
        elif isinstance(event, events.DataReceived):
            self._take_data(stream, event)
        elif stream and isinstance(event, events.ResponseReceived):
            stream.is_refused = False
            (_, status), *fields = event.headers
            stream.head = b"".join([b"HTTP/2.0 %s\r\n" % status, *(b"%s: %s\r\n" % (n, v) for n, v in fields), b"\r\n"])
        elif stream and isinstance(event, events.StreamEnded | events.StreamReset):
            stream.is_whole = isinstance(event, events.StreamEnded)
            stream.is_refused = isinstance(event, events.StreamReset) and event.error_code == ErrorCodes.REFUSED_STREAM
            self._end(stream.number)

    def _take_data(self, stream: Stream | None, event: events.DataReceived) -> None:
        if stream:
            stream.body += event.data[: MAX_RESPONSE_BYTES - len(stream.head) - len(stream.body)]
        if self._takes_bodies:
            self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif event.flow_controlled_length:
            self._h2.increment_flow_control_window(event.flow_controlled_length)

    def _end(self, number: int) -> None:
        if stream := self._open.pop(number, None):
            stream.is_over = True
