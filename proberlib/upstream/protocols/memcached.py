"""memcached's text protocol."""

from __future__ import annotations

from proberlib.syntax import as_text
from proberlib.upstream.conversation import (
    Command,
    Conversation,
    Inbox,
    Malformed,
    Reading,
    Reply,
    Store,
    size,
    with_length,
)

_STORING = ("set", "add", "replace", "append", "prepend", "cas")
_CANNED = {
    "incr": b"1\r\n",
    "decr": b"0\r\n",
    "version": b"VERSION 1.6.0\r\n",
    "stats": b"STAT pid 1\r\nEND\r\n",
    "quit": b"",
}


def memcached(inbox: Inbox, store: Store) -> Conversation:
    while True:
        word, *arguments = (yield from inbox.line()).split() or [b""]
        name = as_text(word.lower())
        if name in ("get", "gets") and arguments:
            # `gets` adds the value's version to its line.
            line_end = b" 1\r\n" if name == "gets" else b"\r\n"
            yield Command(name, arguments, _values(store, arguments, line_end))
            continue
        if name in _STORING:
            answer = yield from _take_value(inbox, store, name, arguments)
        else:
            answer = _answer(store, name, arguments)
        if arguments[-1:] == [b"noreply"]:
            answer = b""
        yield Command(name, arguments, Reply(answer), is_last=name == "quit")


def _values(store: Store, keys: list[bytes], line_end: bytes) -> Reply:
    hits = [(b"VALUE %s %d " % (key, store.flags(key)), value) for key in keys if (value := store.get(key)) is not None]
    if not hits:
        return Reply(b"END\r\n")
    (head, value), *others = hits
    rest = b"".join(b"%s%d%s%s\r\n" % (start, len(other), line_end, other) for start, other in others)
    return with_length(head, len(value), line_end, value + b"\r\n" + rest + b"END\r\n")


def _take_value(inbox: Inbox, store: Store, name: str, arguments: list[bytes]) -> Reading[bytes]:
    if len(arguments) < 4:
        raise Malformed(f"{name} needs a key, flags, a lifetime and a length")
    value = yield from inbox.block(size(arguments[3], "the length"))
    if name == "set" and not store.put(arguments[0], value, size(arguments[1], "the flags field")):
        return b"SERVER_ERROR out of memory storing object\r\n"
    return b"STORED\r\n"


def _answer(store: Store, name: str, arguments: list[bytes]) -> bytes:
    if name == "delete" and arguments:
        return b"DELETED\r\n" if store.delete(arguments[0]) else b"NOT_FOUND\r\n"
    if name == "flush_all":
        store.clear()
        return b"OK\r\n"
    return _CANNED.get(name, b"ERROR\r\n")
