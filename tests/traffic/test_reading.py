import socket
import threading

import pytest

from proberlib.traffic.connection import Endpoint, reset
from proberlib.traffic.http1 import ResponseParser
from proberlib.traffic.reading import Reader, ReadPace, read_together, watch_idle
from proberlib.waiting import pause


@pytest.fixture
def connect():
    """Both ends of a new loopback connection."""
    sockets = []
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def both_ends():
            sockets.extend([Endpoint(*listener.getsockname()).connect(5), listener.accept()[0]])
            return sockets[-2:]

        yield both_ends
    for sock in sockets:
        sock.close()


def test_a_reset_ends_a_response_and_breaks_an_idle_wait(connect):
    (ours, theirs), (idle, peer) = connect(), connect()
    theirs.sendall(b"partial")
    reset(theirs)
    read_together([reader := Reader(ours, 5, ResponseParser())])
    assert (reader.error, reader.response.raw) == (None, b"partial")

    assert watch_idle(idle, 0.001) is None
    reset(peer)
    assert watch_idle(idle, 5) == "reset the connection"


def test_an_endless_trickle_is_given_up(connect):
    ours, theirs = connect()
    reader = Reader(ours, 0.05, ResponseParser())
    reading = threading.Thread(target=read_together, args=([reader],))
    reading.start()
    for _ in range(2000):
        theirs.sendall(b"a")
        pause(0.002)
        if reader.done:
            break
    gave_up_while_data_came = reader.done
    reading.join()
    assert gave_up_while_data_came
    assert isinstance(reader.error, TimeoutError)


def test_our_own_waits_do_not_count_against_the_server(connect):
    ours, theirs = connect()
    theirs.sendall(b"abcde")
    theirs.close()
    read_together([reader := Reader(ours, 0.01, ResponseParser(), pace=ReadPace(2, 100))])
    assert (reader.error, reader.response.raw) == (None, b"abcde")
    assert reader.closed_after >= 0.2


def test_a_silent_leg_does_not_hold_up_the_others(connect):
    (silent, _), (ours, theirs) = connect(), connect()
    theirs.close()
    read_together(readers := [Reader(sock, 0.2, ResponseParser()) for sock in (silent, ours)])
    assert isinstance(readers[0].error, TimeoutError)
    assert readers[1].closed_after < 0.2
