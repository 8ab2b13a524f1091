"""Each fault, as a client sees it and as the journal tells it."""

import socket
import time

import pytest

from proberlib.upstream import conversation, journal
from proberlib.upstream.fake import Backend
from proberlib.upstream.script import plain_script
from tests.upstream.peer import connect, events, read_to_end, talk

STORE = ("proto memcached", "seed k hello")
GET, HIT = b"get k\r\n", b"VALUE k 0 5\r\nhello\r\nEND\r\n"


@pytest.mark.parametrize(
    ("action", "received", "ending", "by"),
    [
        ("rst", b"", "reset", "reset"),
        ("accept_close", b"", "closed", "fault"),
        ("truncate after=7", HIT[:7], "reset", "reset"),
        ("truncate after=half-head then=close", HIT[:6], "closed", "fault"),
        ("truncate after=half-body", HIT[:19], "reset", "reset"),
        ("lie_bytes delta=-2 then=close", HIT.replace(b" 5", b" 3"), "closed", "fault"),
        ("lie_bytes delta=+10 then=reset", HIT.replace(b" 5", b" 15"), "reset", "reset"),
        ("drip bytes=4 ms=1 then=close", HIT, "closed", "fault"),
        ("close_after ms=10", HIT, "closed", "close_after"),
        (r"raw then=close data=no \0", b"no \0", "closed", "fault"),
    ],
)
def test_an_action(upstream, action, received, ending, by):
    fake = upstream(*STORE, f"fault on=get:1 action={action}")
    assert read_to_end(connect(fake, GET)) == (received, ending)
    assert (events(fake, "fault", "applied"), events(fake, "close", "by")) == ([True], [by])
    assert len(events(fake, "send", "n", 0)) == bool(received)
    assert talk(fake, GET) == HIT


@pytest.mark.parametrize(
    ("fault", "sent"),
    [
        ("on=get:1 action=lie_bytes delta=1", b"get absent\r\n"),
        ("on=delete:1 action=truncate after=1", b"delete k noreply\r\n"),
        ("on=get:1 action=cursor_never_zero", GET),
        ("on=idle action=drip bytes=1 ms=1", b""),
    ],
)
def test_a_fault_with_nothing_to_act_on_says_so_and_resets(upstream, fault, sent):
    fake = upstream(*STORE, f"fault {fault}")
    assert read_to_end(connect(fake, sent)) == (b"", "reset")
    assert events(fake, "fault", "applied") == [False]


def test_commands_are_counted_over_all_connections_and_an_exact_number_wins(upstream):
    fake = upstream(*STORE, "fault on=get:* action=raw data=every", "fault on=get:3 action=raw data=third")
    assert talk(fake, GET + b"version\r\n" + GET) == b"everyVERSION 1.6.0\r\nevery"
    assert talk(fake, GET + GET) == b"thirdevery"
    assert events(fake, "fault", "nth") == [1, 2, 3, 4]
    assert events(fake, "cmd", "n") == [1, 2, 3, 1, 2]


def test_any_command_and_the_nth_connection(upstream):
    fake = upstream(*STORE, "fault on=*:2 action=raw data=second", "fault on=connect:2 action=accept_close")
    assert talk(fake, GET + b"connect\r\n" + GET) == HIT + b"second" + HIT
    assert read_to_end(connect(fake)) == (b"", "closed")
    assert talk(fake, GET) == HIT


def test_a_drip_sends_its_first_piece_at_once_and_holds_up_nobody_else(upstream):
    fake = upstream(*STORE, "fault on=get:1 action=drip bytes=4 ms=600000")
    with connect(fake, GET + GET) as slow:
        assert slow.recv(100) == HIT[:4]
        assert talk(fake, GET) == HIT
        with pytest.raises(BlockingIOError):
            slow.setblocking(False)
            slow.recv(100)


def test_replies_keep_their_order_behind_a_drip(upstream):
    assert talk(upstream(*STORE, "fault on=get:1 action=drip bytes=9 ms=2"), GET + b"get x\r\n") == HIT + b"END\r\n"


def test_a_stall_never_answers_and_ends_with_its_client(upstream):
    fake = upstream(*STORE, "fault on=get:1 action=stall")
    assert talk(fake, GET + GET) == b""
    assert (events(fake, "close", "by"), events(fake, "close", "cmds")) == (["peer"], [1])


def test_an_idle_connection_is_closed_once_it_has_been_quiet(upstream):
    fake = upstream(*STORE, "fault on=idle action=close_after ms=120")
    began = time.monotonic()
    assert read_to_end(connect(fake, GET)) == (HIT, "closed")
    assert time.monotonic() - began >= 0.12
    assert events(fake, "close", "by") == ["idle"]


@pytest.mark.parametrize(
    ("proto", "data", "by"),
    [
        ("memcached", b"quit\r\n", "quit"),
        ("memcached", b"set k 0 0 1\r\nlong\r\n", "protocol-error"),
        ("memcached", b"set k 0 0 999999999\r\n", "input-limit"),
        ("memcached", b"x" * 65536, "input-limit"),
        ("redis", b"*1\r\n:1\r\n", "protocol-error"),
        ("http", b"nonsense\r\n\r\n", "protocol-error"),
        ("http", b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\n\r\n", "protocol-error"),
        ("http", b"\x16\x03\x01\x00\x04junk", "protocol-error"),
        ("fastcgi", b"GET / HTTP/1.0\r\n\r\n", "protocol-error"),
        ("scgi", b"a:", "protocol-error"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_why_a_connection_ends(upstream, proto, data, by):
    fake = upstream(f"proto {proto}")
    read_to_end(connect(fake, data))
    assert events(fake, "close", "by") == [by]
    assert len(events(fake, "proto_error", "reason", 0)) == (by == "protocol-error")


def test_it_can_refuse_connections_and_keep_its_port():
    backend = Backend(plain_script("echo"))
    try:
        backend.play(backend.script, accepts=0)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", backend.port))
        with socket.socket() as rival, pytest.raises(OSError, match="in use"):
            rival.bind(("127.0.0.1", backend.port))
        backend.play(backend.script)
        with socket.create_connection(("127.0.0.1", backend.port)) as sock:
            sock.sendall(b"back")
            assert sock.recv(4) == b"back"
    finally:
        backend.close()


def test_its_memory_is_bounded(upstream, monkeypatch):
    monkeypatch.setattr(journal, "KEPT_EVENTS", 50)
    monkeypatch.setattr(conversation, "MAX_STORE_BYTES", 10_000)
    fake = upstream("proto memcached")
    replies = talk(fake, b"".join(b"set %d 0 0 1000\r\n%s\r\n" % (key, bytes(1000)) for key in range(100)))
    assert (replies.count(b"STORED"), replies.count(b"out of memory"), len(fake.journal)) == (8, 92, 50)
    assert talk(fake, b"delete 0\r\nset again 0 0 1000\r\n%s\r\n" % bytes(1000)) == b"DELETED\r\nSTORED\r\n"
