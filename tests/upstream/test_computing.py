"""The Redis and memcached that a suite gets, whose commands act on the store."""

from contextlib import closing

import pytest
import redis

from proberlib.traffic.connection import Endpoint
from proberlib.upstream.fake import Backend
from proberlib.upstream.script import Script
from tests.upstream.peer import talk


def test_memcached():
    dialogue = [
        (b"replace a 0 0 1\r\n1", b"NOT_STORED"),
        (b"incr a 1", b"NOT_FOUND"),
        (b"add a 7 0 1\r\n1", b"STORED"),
        (b"add a 0 0 1\r\n2", b"NOT_STORED"),
        (b"append a 0 0 1\r\n2", b"STORED"),
        (b"prepend a 0 0 1\r\n3", b"STORED"),
        (b"incr a 8", b"320"),
        (b"decr a 400", b"0"),
        (b"incr a x", b"CLIENT_ERROR invalid numeric delta argument"),
        (b"cas a 0 0 1 5\r\nx", b"EXISTS"),
        (b"touch a 1", b"TOUCHED"),
        (b"get a", b"VALUE a 7 1\r\n0\r\nEND"),
    ]
    with closing(Backend(Script("memcached", computes=True))) as backend:
        fake = Endpoint("127.0.0.1", backend.port)
        assert [(said, talk(fake, said + b"\r\n")[:-2]) for said, _ in dialogue] == dialogue
        version = talk(fake, b"gets a\r\n").split()[4]
        assert talk(fake, b"cas a 0 0 1 %s\r\nx\r\n" % version * 2) == b"STORED\r\nEXISTS\r\n"


@pytest.mark.parametrize("version", [2, 3])
def test_redis(version):
    with (
        closing(Backend(Script("redis", computes=True))) as fake,
        redis.Redis("127.0.0.1", fake.port, protocol=version) as r,
    ):
        assert (r.incr("n", 5), r.decr("n"), r.append("n", "2"), r.get("n")) == (5, 4, 2, b"42")
        assert (r.hset("h", mapping={"a": 1, "b": 2}), r.hincrby("h", "a", 2), r.hdel("h", "b", "c")) == (2, 3, 1)
        assert (r.hgetall("h"), r.hmget("h", ["a", "b"])) == ({b"a": b"3"}, [b"3", None])
        assert (r.lpush("l", 1, 2), r.rpush("l", 3), r.lrange("l", 0, -1)) == (2, 3, [b"2", b"1", b"3"])
        assert (r.rpop("l"), list(r.blpop(["absent", "l"])), r.lpop("l"), r.exists("l")) == (
            b"3",
            [b"l", b"2"],
            b"1",
            0,
        )
        assert (r.sadd("s", 1, 2), r.sadd("s", 2), r.srem("s", 1), r.scard("s"), r.type("s")) == (2, 0, 1, 1, b"set")
        assert r.mget("h", "n") == [None, b"42"]
        with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
            r.get("h")
