"""A client that sees the bytes, and how the connection ends."""

import socket

from proberlib.waiting import wait_until


def connect(fake, data=b""):
    sock = socket.create_connection((fake.host, fake.port), timeout=20)
    sock.sendall(data)
    return sock


def read_to_end(sock):
    data = b""
    with sock:
        try:
            while piece := sock.recv(1 << 16):
                data += piece
        except ConnectionResetError:
            return data, "reset"
    return data, "closed"


def talk(fake, data):
    """All that the server says to `data` before it closes."""
    sock = connect(fake, data)
    sock.shutdown(socket.SHUT_WR)
    return read_to_end(sock)[0]


def events(fake, kind, key, count=1):
    """That key of each such event, once there are `count` of them."""

    def found():
        return [event[key] for event in fake.journal if event["ev"] == kind]

    wait_until(lambda: len(found()) >= count, 20)
    return found()
