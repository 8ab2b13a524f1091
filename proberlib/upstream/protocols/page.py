"""The page that HTTP and the gateway protocols answer with."""

from __future__ import annotations

from http import HTTPStatus
from typing import NamedTuple

from proberlib.upstream.conversation import Store
from proberlib.upstream.script import PLAIN_VALUE

REDIRECT = b"x-proberlib-redirect"
"""With this header, a request asks to be sent on to an internal location, as an application does with a download."""
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


class Page(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes | None
    """None if the status allows no body."""


def phrase(status: int) -> bytes:
    return _PHRASES.get(status, b"Unknown")


def page_at(store: Store, target: bytes, redirect: bytes | None) -> Page:
    """`redirect` is the value of the request's header REDIRECT."""
    script = store.script
    body = store.get(target if target in script.seeds else target.partition(b"?")[0])
    if script.status in (204, 304):
        body = None
    elif body is None:
        body = PLAIN_VALUE
    headers = list(script.headers)
    if not any(name.lower() == b"content-type" for name, _ in headers):
        headers.insert(0, (b"Content-Type", b"text/plain"))
    if redirect and redirect.isascii() and redirect.decode().isprintable():
        headers.append((b"X-Accel-Redirect", redirect))
    return Page(script.status, headers, body)
