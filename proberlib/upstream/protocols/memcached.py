"""memcached's text protocol."""

from __future__ import annotations

import re
import zlib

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
_STORED, _NOT_STORED, _NOT_FOUND = b"STORED\r\n", b"NOT_STORED\r\n", b"NOT_FOUND\r\n"
_NUMBER = re.compile(rb"[0-9]{1,20}")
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
            yield Command(name, arguments, _values(store, arguments, with_versions=name == "gets"))
            continue
        if name in _STORING:
            answer = yield from _take_value(inbox, store, name, arguments)
        else:
            answer = _answer(store, name, arguments)
        if arguments[-1:] == [b"noreply"]:
            answer = b""
        yield Command(name, arguments, Reply(answer), is_last=name == "quit")


def _values(store: Store, keys: list[bytes], *, with_versions: bool) -> Reply:
    def line_end(value: bytes) -> bytes:
        return b" %d\r\n" % _version(store, value) if with_versions else b"\r\n"

    hits = [(b"VALUE %s %d " % (key, store.flags(key)), value) for key in keys if (value := store.get(key)) is not None]
    if not hits:
        return Reply(b"END\r\n")
    (head, value), *others = hits
    rest = b"".join(b"%s%d%s%s\r\n" % (start, len(other), line_end(other), other) for start, other in others)
    return with_length(head, len(value), line_end(value), value + b"\r\n" + rest + b"END\r\n")


def _version(store: Store, value: bytes) -> int:
    """What `gets` gives and `cas` compares."""
    return zlib.crc32(value) + 1 if store.script.computes else 1


def _take_value(inbox: Inbox, store: Store, name: str, arguments: list[bytes]) -> Reading[bytes]:
    if len(arguments) < 4:
        raise Malformed(f"{name} needs a key, flags, a lifetime and a length")
    value = yield from inbox.block(size(arguments[3], "the length"))
    if name != "set" and not store.script.computes:
        return _STORED
    key, flags = arguments[0], size(arguments[1], "the flags field")
    old = store.get(key)
    if old is None:
        if name == "cas":
            return _NOT_FOUND
        if name not in ("set", "add"):
            return _NOT_STORED
    elif name == "add":
        return _NOT_STORED
    elif name == "cas" and arguments[4:5] != [b"%d" % _version(store, old)]:
        return b"EXISTS\r\n"
    elif name == "append":
        value, flags = old + value, store.flags(key)
    elif name == "prepend":
        value, flags = value + old, store.flags(key)
    return _STORED if store.put(key, value, flags) else b"SERVER_ERROR out of memory storing object\r\n"


def _count(store: Store, name: str, key: bytes, step: bytes) -> bytes:
    if not _NUMBER.fullmatch(step):
        return b"CLIENT_ERROR invalid numeric delta argument\r\n"
    if (old := store.get(key)) is None:
        return _NOT_FOUND
    if not _NUMBER.fullmatch(old):
        return b"CLIENT_ERROR cannot increment or decrement non-numeric value\r\n"
    number = (int(old) + int(step)) % 2**64 if name == "incr" else max(0, int(old) - int(step))
    store.put(key, b"%d" % number, store.flags(key))
    return b"%d\r\n" % number


def _answer(store: Store, name: str, arguments: list[bytes]) -> bytes:
    if name == "delete" and arguments:
        return b"DELETED\r\n" if store.delete(arguments[0]) else _NOT_FOUND
    if name == "flush_all":
        store.clear()
        return b"OK\r\n"
    if store.script.computes:
        match name, arguments:
            case "incr" | "decr", [key, step, *_]:
                return _count(store, name, key, step)
            case "touch", [key, _, *_]:
                return _NOT_FOUND if store.get(key) is None else b"TOUCHED\r\n"
            case "verbosity", _:
                return b"OK\r\n"
            case "stats", [_, *_]:
                return b"END\r\n"
    return _CANNED.get(name, b"ERROR\r\n")
