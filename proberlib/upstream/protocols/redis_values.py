"""Redis's commands on counters, hashes, lists and sets, for a script that `computes`.

A collection lies in the store as one marshalled value, with its kind in the flags, so the store's limit holds for it.
Nothing expires.
"""

from __future__ import annotations

import marshal
import re
from enum import IntEnum
from typing import Any, TypeAlias

from proberlib.upstream.conversation import Store

Answer: TypeAlias = "bytes | int | str | list[Answer] | None"
"""A `str` is a status, such as OK."""


class Refused(Exception):
    """The text of an error reply."""


class NotComputed(Exception):
    """The command is none of these."""


class _Kind(IntEnum):
    STRING = 0
    HASH = 1
    LIST = 2
    SET = 3


def compute(store: Store, name: str, arguments: list[bytes]) -> Answer:
    """Raises Refused, NotComputed."""
    if not arguments:
        raise NotComputed
    if name == "mset":
        for key, value in zip(arguments[::2], arguments[1::2], strict=False):
            _put(store, key, value, _Kind.STRING)
        return "OK"
    if name in ("blpop", "brpop"):
        for key in arguments[:-1]:
            if store.get(key) is not None:
                return [key, _on_list(store, name[1:], key, [])]
        return None
    for commands in (_on_any, _on_string, _on_hash, _on_list, _on_set):
        try:
            return commands(store, name, arguments[0], arguments[1:])
        except NotComputed:
            continue
    raise NotComputed


def string_at(store: Store, key: bytes) -> bytes | None:
    """Raises Refused if the key holds a collection."""
    return _get(store, key, _Kind.STRING)


def _on_any(store: Store, name: str, key: bytes, _: list[bytes]) -> Answer:
    exists = store.get(key) is not None
    match name:
        case "expire" | "pexpire" | "expireat":
            return int(exists)
        case "ttl" | "pttl":
            return -1 if exists else -2
        case "type":
            return _Kind(store.flags(key)).name.lower() if exists else "none"
    raise NotComputed


def _on_string(store: Store, name: str, key: bytes, rest: list[bytes]) -> Answer:
    match name, rest:
        case ("incr" | "decr", []) | ("incrby" | "decrby", [_]):
            step = _integer(rest[0]) if rest else 1
            number = _integer(string_at(store, key) or b"0") + (step if name.startswith("incr") else -step)
            _put(store, key, b"%d" % number, _Kind.STRING)
            return number
        case "append", [more]:
            value = (string_at(store, key) or b"") + more
            _put(store, key, value, _Kind.STRING)
            return len(value)
        case "strlen", []:
            return len(string_at(store, key) or b"")
        case "setex" | "psetex", [_, value]:
            _put(store, key, value, _Kind.STRING)
            return "OK"
        case "setnx", [value]:
            is_new = store.get(key) is None
            if is_new:
                _put(store, key, value, _Kind.STRING)
            return int(is_new)
        case "getset", [value]:
            old = string_at(store, key)
            _put(store, key, value, _Kind.STRING)
            return old
    raise NotComputed


def _on_hash(store: Store, name: str, key: bytes, rest: list[bytes]) -> Answer:
    if not name.startswith("h"):
        raise NotComputed
    fields: dict[bytes, bytes] = _load(store, key, _Kind.HASH) or {}
    match name, rest:
        case "hset" | "hmset", _:
            if not rest or len(rest) % 2:
                raise Refused(f"ERR wrong number of arguments for '{name}' command")
            added = len(set(rest[::2]) - fields.keys())
            _save(store, key, fields | dict(zip(rest[::2], rest[1::2], strict=True)), _Kind.HASH)
            return added if name == "hset" else "OK"
        case "hincrby", [field, step]:
            number = _integer(fields.get(field, b"0")) + _integer(step)
            _save(store, key, fields | {field: b"%d" % number}, _Kind.HASH)
            return number
        case "hdel", _:
            _save(store, key, {field: value for field, value in fields.items() if field not in rest}, _Kind.HASH)
            return len(fields.keys() & rest)
        case "hget", [field]:
            return fields.get(field)
        case "hmget", _:
            return [fields.get(field) for field in rest]
        case "hexists", [field]:
            return int(field in fields)
        case "hgetall", []:
            return [word for pair in fields.items() for word in pair]
        case "hkeys", []:
            return [*fields]
        case "hvals", []:
            return [*fields.values()]
        case "hlen", []:
            return len(fields)
    raise NotComputed


def _on_list(store: Store, name: str, key: bytes, rest: list[bytes]) -> Answer:
    if name not in ("lpush", "rpush", "lpop", "rpop", "llen", "lrange"):
        raise NotComputed
    items: list[bytes] = _load(store, key, _Kind.LIST) or []
    match name, rest:
        case "lpush" | "rpush", _:
            items = [*reversed(rest), *items] if name == "lpush" else [*items, *rest]
            _save(store, key, items, _Kind.LIST)
            return len(items)
        case "lpop" | "rpop", []:
            taken = items.pop(0 if name == "lpop" else -1) if items else None
            _save(store, key, items, _Kind.LIST)
            return taken
        case "llen", []:
            return len(items)
        case "lrange", [first, last]:
            # The last index is included, so -1 is the end.
            return [*items[_integer(first) : _integer(last) + 1 or None]]
    raise NotComputed


def _on_set(store: Store, name: str, key: bytes, rest: list[bytes]) -> Answer:
    if name not in ("sadd", "srem", "smembers", "sismember", "scard"):
        raise NotComputed
    members: set[bytes] = _load(store, key, _Kind.SET) or set()
    match name, rest:
        case "sadd" | "srem", _:
            changed = members.union(rest) if name == "sadd" else members.difference(rest)
            _save(store, key, changed, _Kind.SET)
            return len(changed ^ members)
        case "smembers", []:
            return [*sorted(members)]
        case "sismember", [member]:
            return int(member in members)
        case "scard", []:
            return len(members)
    raise NotComputed


def _integer(word: bytes) -> int:
    if not re.fullmatch(rb"-?[0-9]{1,19}", word):
        raise Refused("ERR value is not an integer or out of range")
    return int(word)


def _get(store: Store, key: bytes, kind: _Kind) -> bytes | None:
    value = store.get(key)
    if value is not None and store.flags(key) != kind:
        raise Refused("WRONGTYPE Operation against a key holding the wrong kind of value")
    return value


def _put(store: Store, key: bytes, value: bytes, kind: _Kind) -> None:
    if not store.put(key, value, kind):
        raise Refused("OOM the store is full")


def _load(store: Store, key: bytes, kind: _Kind) -> Any:
    value = _get(store, key, kind)
    return value and marshal.loads(value)


def _save(store: Store, key: bytes, collection: Any, kind: _Kind) -> None:
    if collection:
        _put(store, key, marshal.dumps(collection), kind)
    else:
        store.delete(key)
