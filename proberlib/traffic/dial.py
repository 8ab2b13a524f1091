"""Opens the client that speaks a listener's protocol, and asks single questions with it."""

from __future__ import annotations

from contextlib import closing

from proberlib.traffic.client import Client, Http1Client, StreamClient
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.request import Request, Response


def open_client(endpoint: Endpoint, timeout: float, host: str | None = None, *, source: str | None = None) -> Client:
    """`host` is the SNI and the default Host, in place of the endpoint's server name. Raises OSError."""
    host = host or endpoint.server_name
    is_http2 = endpoint.protocol == "http2"
    if host != endpoint.server_name:
        endpoint = endpoint._replace(server_name=host)
    sock = endpoint.connect(timeout, source=source, offer_http2=is_http2)
    # One of the servers behind a listener may have HTTP/2 off.
    if is_http2 and hasattr(sock, "selected_alpn_protocol"):
        is_http2 = sock.selected_alpn_protocol() == "h2"
    if is_http2:
        from proberlib.traffic.http2 import Http2Client

        return Http2Client(sock, timeout, host, "https" if endpoint.tls else "http")
    if endpoint.protocol == "stream":
        return StreamClient(sock, timeout, host)
    return Http1Client(sock, timeout, host)


def ask(endpoint: Endpoint, request: Request, timeout: float, *, source: str | None = None) -> Response:
    """One request on a connection of its own. Raises OSError if the server cannot be reached or falls silent."""
    with closing(open_client(endpoint, timeout, request.host, source=source)) as client:
        client.send(request)
        client.receive()
        client.await_close()
        return client.response


def fetch(endpoint: Endpoint, path: str, timeout: float, *, source: str | None = None) -> Response:
    """A plain GET, over HTTP/1.1 if the listener takes that."""
    return ask(endpoint.preferring("http1"), Request.checked(path), timeout, source=source)
