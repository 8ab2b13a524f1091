"""HTTP/2 for a client that begins with its preface, as `grpc_pass` and `proxy_http_version 2` do."""

from __future__ import annotations

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import ConnectionTerminated, DataReceived, RequestReceived, StreamEnded, StreamReset
from h2.exceptions import H2Error

from proberlib.syntax import as_text
from proberlib.upstream.conversation import Command, Conversation, Inbox, Malformed, Reply, Store
from proberlib.upstream.protocols.page import REDIRECT, page_at

_GRPC = b"application/grpc"
_FRAME_HEAD_BYTES, _LENGTH_BYTES = 9, 3
_LONGEST_FRAME = (1 << 24) - 1

_Fields = dict[bytes, bytes]


def http2(inbox: Inbox, store: Store) -> Conversation:
    connection = H2Connection(H2Configuration(client_side=False, validate_inbound_headers=False))
    connection.initiate_connection()
    requests: dict[int, _Fields] = {}
    try:
        while True:
            ended = []
            for event in connection.receive_data((yield from inbox.some())):
                if isinstance(event, RequestReceived):
                    requests[event.stream_id] = dict(event.headers)
                elif isinstance(event, DataReceived):
                    connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, StreamEnded):
                    ended.append(event.stream_id)
                elif isinstance(event, StreamReset):
                    requests.pop(event.stream_id, None)
                elif isinstance(event, ConnectionTerminated):
                    requests.clear()
            # Settings and window updates are no part of a reply, so no fault touches them.
            yield connection.data_to_send()
            for stream in ended:
                if (fields := requests.pop(stream, None)) is not None:
                    name = as_text(fields.get(b":method", b"GET").lower())
                    yield Command(name, [fields.get(b":path", b"/")], _reply(connection, stream, fields, store))
    except H2Error as error:
        raise Malformed(f"HTTP/2: {error!r}"[:200]) from None


def _reply(connection: H2Connection, stream: int, fields: _Fields, store: Store) -> Reply:
    """A gRPC call gets the page as its one message. The reply must fit the client's window. nginx's is 2 GiB."""
    status, headers, body = page_at(store, fields.get(b":path", b"/"), fields.get(REDIRECT))
    if body is not None and fields.get(b"content-type", b"").startswith(_GRPC):
        headers = [(b"content-type", _GRPC), *(field for field in headers if field[0].lower() != b"content-type")]
        body = b"\0" + len(body).to_bytes(4, "big") + body
    elif body is not None and not store.script.chunked:
        headers.append((b"content-length", b"%d" % len(body)))
    if fields.get(b":method") == b"HEAD":
        body = None
    connection.send_headers(stream, [(b":status", b"%d" % status), *headers], end_stream=body is None)
    head = connection.data_to_send()
    if body is None:
        return Reply(head, len(head))

    most = connection.max_outbound_frame_size
    step = min(store.script.chunk_bytes or most, most)
    for start in range(0, len(body), step):
        connection.send_data(stream, body[start : start + step])
    connection.send_headers(stream, store.script.trailers or [(b"grpc-status", b"0")], end_stream=True)
    rest = connection.data_to_send()

    def declaring(delta: int) -> bytes:
        """It is the first frame after the head that lies about its length."""
        length = int.from_bytes(rest[:_LENGTH_BYTES], "big") + delta
        return head + min(max(length, 0), _LONGEST_FRAME).to_bytes(_LENGTH_BYTES, "big") + rest[_LENGTH_BYTES:]

    return Reply(head + rest, len(head) + _FRAME_HEAD_BYTES, declaring)
