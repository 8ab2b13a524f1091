"""Redis's protocol, in versions 2 and 3. A command that it does not carry out gets a reply of the right shape."""

from __future__ import annotations

from contextlib import suppress
from fnmatch import fnmatchcase

from proberlib.syntax import as_text
from proberlib.upstream.conversation import (
    MAX_INPUT_BYTES,
    Command,
    Conversation,
    Inbox,
    Malformed,
    Pause,
    Reading,
    Reply,
    Store,
    TooLarge,
    size,
    with_length,
)
from proberlib.upstream.protocols.redis_values import Answer, NotComputed, Refused, compute, string_at

ENDLESS_SCAN = b"*2\r\n$1\r\n7\r\n*0\r\n"

_OK = b"+OK\r\n"
_MAX_WORDS = 100_000
_WORDS_NEEDED = {"get": 1, "set": 2, "del": 1, "exists": 1, "scan": 1, "echo": 1, "mget": 1}
_SHAPES = {
    b":1\r\n": "append dbsize decr decrby eval evalsha expire expireat hdel hexists hincrby hlen hset hsetnx incr "
    "incrby llen lpush persist pexpire pttl publish rpush sadd scard setnx sismember srem strlen ttl unlink zadd "
    "zcard zcount zrem zremrangebyscore",
    b"*0\r\n": "command hkeys hvals keys lrange smembers zrange zrangebyscore zrevrange",
    b"$0\r\n\r\n": "info",
}
_CANNED = {name: reply for reply, names in _SHAPES.items() for name in names.split()}
_GIVE_NULL = ("getdel", "getex", "getset", "hget", "lindex", "lpop", "rpop", "spop", "zscore")


def redis(inbox: Inbox, store: Store) -> Conversation:
    client = _Client(store)
    while True:
        if words := (yield from _words(inbox)):
            name = as_text(words[0].lower())
            if store.script.computes and name in ("blpop", "brpop"):
                yield from _block_if_empty(inbox, store, words[1:])
            yield Command(name, words[1:], client.answer(name, words[1:]), name == "quit")


def _block_if_empty(inbox: Inbox, store: Store, arguments: list[bytes]) -> Conversation:
    """For the whole of its timeout, of which 0 is endless. A push meanwhile does not end the wait."""
    if len(arguments) < 2 or not arguments[-1].isdigit() or any(store.get(key) for key in arguments[:-1]):
        return
    if seconds := int(arguments[-1][:6]):
        yield Pause(1000 * seconds)
        return
    while True:
        yield from inbox.some()


def _words(inbox: Inbox) -> Reading[list[bytes]]:
    line = yield from inbox.line()
    if not line.startswith(b"*"):
        return line.split()
    words: list[bytes] = []
    room = MAX_INPUT_BYTES
    for _ in range(size(line[1:], "an array's length")):
        if not (line := (yield from inbox.line())).startswith(b"$"):
            raise Malformed("a command's word is not a bulk string")
        length = size(line[1:], "a string's length")
        if (room := room - length) < 0 or len(words) == _MAX_WORDS:
            raise TooLarge
        words.append((yield from inbox.block(length)))
    return words


def _bulk(value: bytes) -> Reply:
    return with_length(b"$", len(value), b"\r\n", value + b"\r\n")


def _array(items: list[bytes]) -> bytes:
    return b"*%d\r\n" % len(items) + b"".join(items)


class _Client:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._version = 2
        self._channels: dict[bytes, None] = {}
        self._transaction: list[bytes] | None = None

    def answer(self, name: str, arguments: list[bytes]) -> Reply:
        if name in ("exec", "discard") and self._transaction is not None:
            replies, self._transaction = self._transaction, None
            return Reply(_array(replies) if name == "exec" else _OK)
        try:
            reply = self._run(name, arguments)
        except Refused as error:
            reply = Reply(f"-{error}\r\n".encode())
        if self._transaction is not None:
            if len(self._transaction) == _MAX_WORDS:
                raise TooLarge
            self._transaction.append(reply.data)
            return Reply(b"+QUEUED\r\n")
        if name == "multi":
            self._transaction = []
        return reply

    def _run(self, name: str, arguments: list[bytes]) -> Reply:
        if len(arguments) < _WORDS_NEEDED.get(name, 0):
            return Reply(b"-ERR wrong number of arguments for '%s' command\r\n" % name.encode())
        if name == "get":
            return self._value(string_at(self._store, arguments[0]))
        if self._store.script.computes:
            if name in ("subscribe", "unsubscribe", "psubscribe", "punsubscribe"):
                return Reply(self._subscribe(name, arguments))
            with suppress(NotComputed):
                return self._encoded(compute(self._store, name, arguments), is_map=name == "hgetall")
        if name in ("ping", "echo"):
            return _bulk(arguments[0]) if arguments else Reply(b"+PONG\r\n")
        if name in _GIVE_NULL:
            return self._value(None)
        return Reply(self._without_length(name, arguments))

    def _subscribe(self, name: str, channels: list[bytes]) -> bytes:
        """It is confirmed, but no message ever follows."""
        confirmations = []
        for channel in channels or list(self._channels):
            if name.endswith("unsubscribe"):
                self._channels.pop(channel, None)
            elif len(self._channels) < _MAX_WORDS:
                self._channels[channel] = None
            confirmations.append(self._encoded([name.encode(), channel, len(self._channels)]).data)
        return b"".join(confirmations) or self._encoded([name.encode(), None, 0]).data

    def _encoded(self, answer: Answer, *, is_map: bool = False) -> Reply:
        if isinstance(answer, str):
            return Reply(f"+{answer}\r\n".encode())
        if isinstance(answer, int):
            return Reply(b":%d\r\n" % answer)
        if isinstance(answer, list):
            items = [self._encoded(item).data for item in answer]
            return Reply(self._map(items) if is_map else _array(items))
        return self._value(answer)

    def _without_length(self, name: str, arguments: list[bytes]) -> bytes:
        store = self._store
        match name:
            case "set":
                return self._set(arguments[0], arguments[1], {word.lower() for word in arguments[2:]})
            case "del":
                return b":%d\r\n" % sum(map(store.delete, arguments))
            case "exists":
                return b":%d\r\n" % sum(store.get(key) is not None for key in arguments)
            case "mget":
                return self._encoded([None if store.flags(key) else store.get(key) for key in arguments]).data
            case "hmget":
                return _array([self._value(None).data for _ in arguments[1:]])
            case "hgetall":
                return self._map([])
            case "scan":
                options = dict(zip(map(bytes.lower, arguments[1::2]), arguments[2::2], strict=False))
                keys = [_bulk(key).data for key in store if fnmatchcase(key, options.get(b"match", b"*"))]
                return _array([_bulk(b"0").data, _array(keys)])
            case "flushall" | "flushdb":
                store.clear()
            case "hello":
                self._version = 3 if arguments[:1] == [b"3"] else 2
                named = [_bulk(word).data for word in (b"server", b"redis", b"version", b"7.0.0", b"proto")]
                return self._map([*named, b":%d\r\n" % self._version])
        return _CANNED.get(name, _OK)

    def _set(self, key: bytes, value: bytes, options: set[bytes]) -> bytes:
        exists = self._store.get(key) is not None
        if (exists and b"nx" in options) or (not exists and b"xx" in options):
            return self._value(None).data
        return _OK if self._store.put(key, value) else b"-OOM the store is full\r\n"

    def _value(self, value: bytes | None) -> Reply:
        if value is None:
            return Reply(b"_\r\n" if self._version == 3 else b"$-1\r\n")
        return _bulk(value)

    def _map(self, items: list[bytes]) -> bytes:
        if self._version == 2:
            return _array(items)
        return b"%%%d\r\n" % (len(items) // 2) + b"".join(items)
