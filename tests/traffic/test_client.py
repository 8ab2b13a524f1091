"""Every caller reads the same reply in the same way."""

import socket
import threading
from contextlib import ExitStack, closing, contextmanager

import pytest

from proberlib.traffic.client import Http1Client, receive_together
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.dial import ask, fetch, open_client
from proberlib.traffic.request import Request

SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n"
HINTS = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"


@contextmanager
def answering(reply, *, closes, clients=2):
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as accepted:
        listener.settimeout(10)

        def answer():
            for _ in range(clients):
                sock = accepted.enter_context(listener.accept()[0])
                sock.recv(4096)
                sock.sendall(reply)
                if closes:
                    sock.close()

        thread = threading.Thread(target=answer)
        thread.start()
        yield Endpoint(*listener.getsockname())
        thread.join()


@pytest.mark.parametrize(
    ("reply", "closes", "status", "body", "keeps_alive"),
    [
        (SIZED + b"ok", False, 200, b"ok", True),
        (HINTS + HINTS + SIZED + b"ok", False, 200, b"ok", True),
        (HINTS, True, 103, b"", False),
        (b"HTTP/1.1 101 Switching Protocols\r\n\r\n", False, 101, b"", False),
        (b"HTTP/1.0 200 OK\r\n\r\nup to the close", True, 200, b"up to the close", False),
        (b"HTTP/1.1 200 OK\r\nConnection:Close\r\nContent-Length: 0\r\n\r\n", False, 200, b"", False),
        (SIZED + b"o", True, 200, b"o", False),
        (SIZED + b"ok and more", True, 200, b"ok and more", False),
        (b"", True, -1, b"", False),
    ],
)
def test_a_single_request_and_a_hunt_agree(reply, closes, status, body, keeps_alive):
    with answering(reply, closes=closes) as endpoint:
        response = fetch(endpoint, "/", 5)
        assert (response.status, response.body, response.raw) == (status, body, reply)
        with closing(open_client(endpoint, 5)) as client:
            client.send(Request(), keep_alive=True)
            assert (client.receive().status, client.is_reusable) == (status, keeps_alive)


def test_the_reply_to_head_has_no_body():
    with answering(SIZED, closes=False, clients=1) as endpoint:
        assert ask(endpoint, Request(method="HEAD"), 5).raw == SIZED


def test_pipelined_replies_that_arrive_in_one_read_are_told_apart():
    replies = SIZED + b"HTTP/1.1 404 Not Found\r\nContent-Length: 2\r\n\r\nno"
    with answering(replies, closes=False, clients=1) as endpoint, closing(open_client(endpoint, 5)) as client:
        client.write(b"two requests")
        for method, status in (("HEAD", 200), ("GET", 404)):
            client.expect_reply(method)
            receive_together([client], 5)
            assert client.status == status


def test_a_silent_connection_does_not_cost_the_others_their_replies():
    (silent, silent_peer), (served, served_peer) = socket.socketpair(), socket.socketpair()
    with silent, silent_peer, served, served_peer:
        served_peer.sendall(SIZED + b"ok")
        clients = [Http1Client(sock, 5, None) for sock in (silent, served)]
        for client in clients:
            client.expect_reply("GET")
        with pytest.raises(TimeoutError):
            receive_together(clients, 0.01)
        assert [client.status for client in clients] == [-1, 200]
