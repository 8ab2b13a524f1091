"""What a protocol is made of: a generator that reads from an Inbox and yields each command with its right reply.

It does no I/O and knows nothing of faults, so every fault works on every protocol.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeVar

from proberlib.upstream.script import Script

MAX_INPUT_BYTES = 16 << 20
MAX_STORE_BYTES = 64 << 20
_MAX_LINE_BYTES = 64 << 10
# What Python spends on an entry beside its key and value.
_ENTRY_BYTES = 200

T = TypeVar("T")
Reading = Generator[None, None, T]
Contents = dict[bytes, tuple[bytes, int]]
"""The value and the flags of each key in a store."""


class Reply(NamedTuple):
    data: bytes
    body_start: int = 0
    with_length_off_by: Callable[[int], bytes] | None = None
    """None if the reply declares no length."""


class Command(NamedTuple):
    name: str
    arguments: list[bytes]
    reply: Reply
    is_last: bool = False


class Pause(NamedTuple):
    """Input still arrives meanwhile."""

    ms: int


class HalfClose:
    """The server will send nothing more."""


# None asks for more input. Bytes are sent without being a command's reply, as "100 Continue" is.
Conversation = Iterator[Command | bytes | Pause | HalfClose | None]


class Malformed(Exception):
    """The client does not speak the protocol."""


class TooLarge(Exception):
    """One command is larger than the server will hold."""


def with_length(before: bytes, length: int, after: bytes, body: bytes, form: bytes = b"%d") -> Reply:
    """A reply whose head declares a length between `before` and `after`."""

    def declaring(delta: int) -> bytes:
        return before + form % (length + delta) + after + body

    data = declaring(0)
    return Reply(data, len(data) - len(body), declaring)


def size(word: bytes, what: str) -> int:
    if not (word.isdigit() and len(word) < 20):
        raise Malformed(f"{what} is not a number")
    return int(word)


class Inbox:
    """What has arrived and is not yet read. Each method yields until it has enough."""

    def __init__(self) -> None:
        self.data = bytearray()

    def exactly(self, count: int) -> Reading[bytes]:
        if count > MAX_INPUT_BYTES:
            raise TooLarge
        while len(self.data) < count:
            yield
        taken = bytes(self.data[:count])
        del self.data[:count]
        return taken

    def some(self, most: int = 1 << 16) -> Reading[bytes]:
        while not self.data:
            yield
        return (yield from self.exactly(min(len(self.data), most)))

    def skip(self, count: int) -> Reading[None]:
        while count:
            count -= len((yield from self.some(count)))

    def line(self, end: bytes = b"\n") -> Reading[bytes]:
        while (found := self.data.find(end, 0, _MAX_LINE_BYTES)) < 0:
            if len(self.data) >= _MAX_LINE_BYTES:
                raise TooLarge
            yield
        return (yield from self.exactly(found + 1))[:-1].removesuffix(b"\r")

    def block(self, count: int) -> Reading[bytes]:
        """So many bytes, and the CRLF that follows them."""
        data = yield from self.exactly(count + 2)
        if not data.endswith(b"\r\n"):
            raise Malformed("a value is longer than its declared length")
        return data[:-2]


class Store:
    """The values that all connections share. Nothing expires or is evicted, so a full store refuses more."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.known_requests: dict[bytes, Command] = {}
        self._entries: Contents = {}
        self._bytes = 0
        for key, value in script.seeds.items():
            self.put(key, value)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._entries)

    def get(self, key: bytes) -> bytes | None:
        return self._entries[key][0] if key in self._entries else self.script.default

    def flags(self, key: bytes) -> int:
        return self._entries.get(key, (b"", 0))[1]

    def put(self, key: bytes, value: bytes, flags: int = 0) -> bool:
        self.delete(key)
        cost = len(key) + len(value) + _ENTRY_BYTES
        if self._bytes + cost > MAX_STORE_BYTES:
            return False
        self._entries[key] = value, flags
        self._bytes += cost
        return True

    def delete(self, key: bytes) -> bool:
        if entry := self._entries.pop(key, None):
            self._bytes -= len(key) + len(entry[0]) + _ENTRY_BYTES
        return entry is not None

    def contents(self) -> Contents:
        return dict(self._entries)

    def restore(self, contents: Contents) -> None:
        self.clear()
        for key, (value, flags) in contents.items():
            self.put(key, value, flags)

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0
