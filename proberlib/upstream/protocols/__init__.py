"""The protocols that the fake upstream speaks. Each is loaded when a script asks for it."""

from __future__ import annotations

import importlib
from collections.abc import Callable

from proberlib.upstream.conversation import Command, Conversation, Inbox, Reply, Store
from proberlib.upstream.protocols.canned import canned

Protocol = Callable[[Inbox, Store], Conversation]

_HOMES = {"http": "http", "memcached": "memcached", "redis": "redis", "fastcgi": "cgi", "scgi": "cgi", "uwsgi": "cgi"}


def echo(inbox: Inbox, _: Store) -> Conversation:
    while True:
        data = yield from inbox.some()
        yield Command("data", [data], Reply(data))


def protocol(name: str) -> Protocol:
    if name == "echo":
        return echo
    if name == "canned":
        return canned
    found: Protocol = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return found
