"""The one reader of HTTP/1 responses: a state machine that is fed bytes and does no I/O."""

from __future__ import annotations

from collections.abc import Callable

from proberlib.traffic.chunks import BadFraming, chunk_size
from proberlib.traffic.request import MAX_RESPONSE_BYTES, NO_REPLY, Response

_BLANK_LINE = b"\r\n\r\n"
_SWITCHING_PROTOCOLS = 101


class ResponseParser:
    """Finds where one response ends, however its bytes are cut. It keeps the first 8 MiB of them.

    With `interim_is_final`, a 1xx counts as the response. Rule files need that to answer `100 Continue` themselves.
    """

    def __init__(self, method: str = "GET", *, interim_is_final: bool = False) -> None:
        self.complete = False
        self.unframed: str | None = None
        """Why only the close can tell where this response ends."""
        self.received = 0
        self._method = method
        self._interim_is_final = interim_is_final
        self._kept = bytearray()
        self._unparsed = bytearray()
        self._start = 0
        self._searched = 0
        self._body_left = 0
        # A bound method would make a cycle, and keep the response in memory until the next collection.
        self._step: Callable[[ResponseParser], bool] = ResponseParser._head

    def feed(self, data: bytes) -> None:
        self.received += len(data)
        self._kept += data[: MAX_RESPONSE_BYTES - len(self._kept)]
        if self.unframed or len(self._unparsed) > MAX_RESPONSE_BYTES:
            return
        self._unparsed += data
        try:
            while not self.complete and self._step(self):
                pass
        except BadFraming as error:
            self.unframed = str(error)

    @property
    def response(self) -> Response:
        """All that has arrived, with any surplus."""
        return Response(bytes(self._kept), self._start)

    @property
    def surplus(self) -> bytes:
        """What came after the response's end: another response, or the protocol that a 101 switched to."""
        return bytes(self._unparsed) if self.complete else b""

    @property
    def defect(self) -> str | None:
        """What would be wrong with the response, if no more of it came."""
        if self.complete:
            return None
        response = self.response
        if not response.raw:
            return NO_REPLY
        if response.head is None:
            return "the reply ends within its head"
        if not response.is_chunked and response.header("content-length") is None:
            # It ends where the connection does.
            return None
        if self.unframed:
            return f"the reply is badly framed: {self.unframed}"
        if response.is_chunked:
            return "the reply ends before its last chunk"
        return f"the reply is shorter than its Content-Length, by {self._body_left}"

    @property
    def keeps_alive(self) -> bool:
        """Whether the connection can take another request."""
        if not self.complete or self._unparsed:
            return False
        response = self.response
        return response.status != _SWITCHING_PROTOCOLS and "close" not in (response.header("connection") or "").lower()

    # Each step takes what it can from the unparsed bytes, and returns False if it needs more.

    def _head(self) -> bool:
        start = self.received - len(self._unparsed)
        if self._unparsed:
            self._start = start
        if (text := self._take_through(_BLANK_LINE)) is None:
            return False
        head = Response(text)
        is_interim = 100 <= head.status < 200
        if is_interim and head.status != _SWITCHING_PROTOCOLS and not self._interim_is_final:
            return True
        if is_interim or head.status in (204, 304) or self._method == "HEAD":
            self.complete = True
        elif head.is_chunked:
            self._step = ResponseParser._size_line
        else:
            self._body_left, self._step = _content_length(head), ResponseParser._counted_body
        return True

    def _counted_body(self) -> bool:
        self.complete = self._skip_body()
        return self.complete

    def _size_line(self) -> bool:
        if (line := self._take_through(b"\n")) is None:
            return False
        self._body_left = chunk_size(line)
        self._step = ResponseParser._chunk_data if self._body_left else ResponseParser._trailer
        return True

    def _chunk_data(self) -> bool:
        if not self._skip_body() or len(self._unparsed) < 2:
            return False
        if not self._unparsed.startswith(b"\r\n"):
            raise BadFraming("no CRLF follows a chunk")
        del self._unparsed[:2]
        self._step = ResponseParser._size_line
        return True

    def _trailer(self) -> bool:
        line = self._take_through(b"\r\n")
        self.complete = line == b"\r\n"
        return line is not None

    def _skip_body(self) -> bool:
        count = min(self._body_left, len(self._unparsed))
        del self._unparsed[:count]
        self._body_left -= count
        return not self._body_left

    def _take_through(self, mark: bytes) -> bytes | None:
        found = self._unparsed.find(mark, self._searched)
        if found < 0:
            self._searched = max(0, len(self._unparsed) - len(mark))
            return None
        taken = bytes(self._unparsed[: found + len(mark)])
        del self._unparsed[: len(taken)]
        self._searched = 0
        return taken


def _content_length(head: Response) -> int:
    if (declared := head.header("content-length")) is None:
        raise BadFraming("the response has neither Content-Length nor chunked framing")
    lengths = declared.split(", ")
    for length in lengths:
        if not (length.isascii() and length.isdigit()) or len(length) > 30:
            raise BadFraming(f"Content-Length {length[:40]!r} is not a number")
    if len(set(map(int, lengths))) > 1:
        raise BadFraming("the response has two different Content-Length values")
    return int(lengths[0])
