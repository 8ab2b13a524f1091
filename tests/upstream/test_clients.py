"""The protocols, against clients that we did not write: nginx's modules, redis-py, http.client and wsproto."""

import http.client
import socket
from contextlib import closing

import pytest
import redis
from h2.connection import H2Connection
from h2.events import StreamEnded
from wsproto import ConnectionType, WSConnection
from wsproto import events as ws

from proberlib.upstream.fake import DatagramSink
from tests.upstream.peer import connect, events, talk

LARGE = "0123456789" * 20_000
KEEP_ALIVE = 'proxy_http_version 1.1; proxy_set_header Connection "";'


def fetch(server, path, method="GET", body=None):
    with closing(http.client.HTTPConnection(server.host, server.port, timeout=20)) as client:
        client.request(method, path, body)
        reply = client.getresponse()
        return reply.status, reply.read().decode(), reply.getheader("X-From")


def passing(kind):
    variables = (
        f"{kind}_param {name} ${name.lower()};" for name in ("REQUEST_METHOD", "REQUEST_URI", "CONTENT_LENGTH")
    )
    return f"{kind}_pass pool; {kind}_param PADDING {'x' * 200}; {' '.join(variables)}"


@pytest.mark.parametrize(
    ("script", "location", "connections"),
    [
        ("proto http", "proxy_pass http://pool; proxy_http_version 1.0;", 4),
        ("proto http", f"proxy_pass http://pool; {KEEP_ALIVE}", 1),
        ("proto http", f"proxy_pass https://pool; {KEEP_ALIVE}", 1),
        ("proto http\nchunked", "proxy_pass http://pool; proxy_http_version 1.0;", 4),
        ("proto http\ntrailer X-Sum: 1", f"proxy_pass http://pool; {KEEP_ALIVE}", 1),
        ("proto fastcgi", passing("fastcgi"), 4),
        ("proto fastcgi", passing("fastcgi") + "fastcgi_keep_conn on;", 1),
        ("proto scgi", passing("scgi"), 4),
        ("proto uwsgi", passing("uwsgi"), 4),
    ],
    ids=["1.0", "1.1", "tls", "until-close", "trailers", "fastcgi", "fastcgi-keep", "scgi", "uwsgi"],
)
def test_nginx_gets_its_pages(upstream, serve, script, location, connections):
    fake = upstream(script, "header X-From: fake", f"seed /large {LARGE}")
    server = serve(location, http=f"upstream pool {{ server 127.0.0.1:{fake.port}; keepalive 1; }}")
    assert fetch(server, "/") == (200, "ok\n", "fake")
    assert fetch(server, "/large?a=1") == (200, LARGE, "fake")
    assert fetch(server, "/form", "POST", LARGE) == (200, "ok\n", "fake")
    assert fetch(server, "/", "HEAD") == (200, "", "fake")
    assert events(fake, "cmd", "cmd") == ["get", "get", "post", "head"]
    assert events(fake, "cmd", "args") == [["/"], ["/large?a=1"], ["/form"], ["/"]]
    assert len(events(fake, "accept", "conn")) == connections
    assert "[error]" not in server.error_log.read_text()


def test_nginx_reads_memcached_and_sees_a_lie(upstream, serve):
    fake = upstream("proto memcached", "seed /k hello", "fault on=get:4 action=lie_bytes delta=-1")
    server = serve(f"set $memcached_key $uri; memcached_pass 127.0.0.1:{fake.port};")
    assert talk(fake, b"set /new 0 0 3\r\na\r\n\r\n") == b"STORED\r\n"
    assert [fetch(server, path)[:2] for path in ("/k", "/new")] == [(200, "hello"), (200, "a\r\n")]
    assert fetch(server, "/absent")[0] == 404
    assert fetch(server, "/k")[1] == "hell"
    assert "memcached sent invalid trailer" in server.error_log.read_text()


def test_the_rest_of_memcached(upstream):
    dialogue = {
        b"set a 7 0 1 noreply\r\n1": b"",
        b"gets a absent k": b"VALUE a 7 1 1\r\n1\r\nVALUE k 0 0 1\r\n\r\nEND\r\n",
        b"append a 0 0 3\r\nget": b"STORED\r\n",
        b"incr a 1": b"1\r\n",
        b"delete a": b"DELETED\r\n",
        b"delete  a": b"NOT_FOUND\r\n",
        b"flush_all": b"OK\r\n",
        b"get k": b"END\r\n",
        b"nonsense": b"ERROR\r\n",
    }
    fake = upstream("proto memcached", 'seed k ""')
    assert talk(fake, b"\r\n".join([*dialogue, b""])) == b"".join(dialogue.values())


@pytest.mark.parametrize("version", [2, 3])
def test_a_redis_client(upstream, version):
    fake = upstream("proto redis", "seed seeded 1", "fault on=scan:2 action=cursor_never_zero")
    with redis.Redis(fake.host, fake.port, protocol=version) as client:
        assert client.ping() and client.set("a", b"\r\n\0" * 100_000) and not client.set("a", 2, nx=True)
        assert client.mget("a", "absent") == [b"\r\n\0" * 100_000, None]
        assert client.scan(match="s*") == (0, [b"seeded"])
        assert client.scan() == (7, [])
        assert client.pipeline().exists("a", "b").delete("a").get("a").execute() == [1, 1, None]
        shapes = client.incr("n"), client.hget("h", "f"), client.hgetall("h"), client.lrange("l", 0, 1)
        assert shapes == (1, None, {}, [])
        assert client.flushall() and client.get("seeded") is None
        with pytest.raises(redis.ResponseError, match="wrong number"):
            client.execute_command("SET", "a")
    assert talk(fake, b"PING\r\nQUIT\r\nPING\r\n") == b"+PONG\r\n+OK\r\n"


def test_http_on_the_wire(upstream):
    fake = upstream(
        "proto http", "status 404", "interim 103", "trailer A: b", "fault on=get:2 action=lie_bytes delta=9"
    )
    reply = (
        b"HTTP/1.1 103 Early Hints\r\n\r\n"
        b"HTTP/1.1 404 Not Found\r\nContent-Type: text/plain\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"3\r\nok\n\r\n0\r\nA: b\r\n\r\n"
    )
    assert talk(fake, b"GET / HTTP/1.1\r\nHost: a\r\n\r\n" * 2) == reply + reply.replace(b"\n3\r", b"\nc\r")
    # Twice, since a request that the server has seen before takes a shorter way.
    for _ in range(2):
        with connect(fake, b"PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n") as sock:
            assert sock.recv(1000) == b"HTTP/1.1 100 Continue\r\n\r\n"
            sock.sendall(b"x")
            assert sock.recv(1000) == reply


def test_a_websocket_through_nginx(upstream, serve):
    fake = upstream("proto http", "fault on=message:3 action=accept_close")
    upgrade = "proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;"
    client = WSConnection(ConnectionType.CLIENT)
    with serve(f"proxy_pass http://127.0.0.1:{fake.port}; {upgrade}").connect() as sock:

        def answer_to(*sent):
            sock.sendall(b"".join(map(client.send, sent)))
            client.receive_data(sock.recv(1000) or None)
            return next(client.events())

        assert isinstance(answer_to(ws.Request("prober", "/chat")), ws.AcceptConnection)
        assert answer_to(ws.TextMessage("é", message_finished=False), ws.TextMessage("!")).data == "é!"
        assert answer_to(ws.Ping(b"p")) == ws.Pong(b"p")
        assert answer_to(ws.BytesMessage(b"\xff")).data == b"\xff"
        assert answer_to(ws.TextMessage("lost")).code == 1006


def test_echo_sends_back_more_than_the_sockets_hold(upstream):
    data = b"\x16\x03" + bytes(range(256)) * 32_000
    assert talk(upstream("proto echo"), data) == data


def test_nginx_resolves_any_name_to_it_and_can_log_to_the_same_port(upstream, serve):
    fake = upstream("proto http")
    with closing(DatagramSink()) as sink:
        logging = f"resolver 127.0.0.1:{sink.port}; access_log syslog:server=127.0.0.1:{sink.port};"
        server = serve(f"{logging} proxy_pass http://$arg_name.invalid:{fake.port};")
        assert [fetch(server, f"/?name={name}")[:2] for name in "ab"] == [(200, "ok\n")] * 2
        server.check_log()
    with socket.socket(type=socket.SOCK_DGRAM) as freed:
        freed.bind(("127.0.0.1", sink.port))


def test_a_grpc_call_gets_one_message_and_its_status(upstream):
    fake = upstream("proto http", "seed /pkg.Greeter/Hello hi")
    client, events = H2Connection(), []
    client.initiate_connection()
    with socket.create_connection((fake.host, fake.port), timeout=20) as sock:
        for stream in 1, 3:
            fields = {":method": "POST", ":scheme": "http", ":authority": "a", ":path": "/pkg.Greeter/Hello"}
            client.send_headers(stream, [*fields.items(), ("content-type", "application/grpc")])
            client.send_data(stream, bytes(5), end_stream=True)
            sock.sendall(client.data_to_send())
            while not any(isinstance(event, StreamEnded) and event.stream_id == stream for event in events):
                data = sock.recv(1 << 16)
                assert data
                events += client.receive_data(data)
    parts = [getattr(event, "headers", None) or getattr(event, "data", None) for event in events]
    head = [(b":status", b"200"), (b"content-type", b"application/grpc")]
    assert list(filter(None, parts)) == [head, b"\0\0\0\0\2hi", [(b"grpc-status", b"0")]] * 2
