"""Leases blocks of loopback ports, so that parallel scenarios and separate runs never share one."""

from __future__ import annotations

import errno
import random
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from proberlib.errors import ProberError

# Scenarios use ports up to 40 above their own.
_BLOCK = 48
# Below the kernel's ephemeral range, where an outgoing connection could take a port at any moment.
_FIRST, _LAST = 20016, 32700


def is_taken(port: int) -> bool:
    """Tries to bind it, since a connection would disturb whatever program listens there."""
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind(("127.0.0.1", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


@contextmanager
def lease_ports() -> Iterator[int]:
    """The first port of a free block. The lease is an abstract socket, which dies with its holder."""
    blocks = range(_FIRST, _LAST, _BLOCK)
    for first in random.SystemRandom().sample(blocks, len(blocks)):
        with socket.socket(socket.AF_UNIX) as lease:
            try:
                lease.bind(f"\0proberlib-ports-{first}")
            except OSError:
                continue
            if not any(map(is_taken, range(first, first + _BLOCK))):
                yield first
                return
    raise ProberError(f"no block of {_BLOCK} free ports between {_FIRST} and {_LAST}; set PROBER_PORT")


def ports_from(first: int, leases: ExitStack) -> Iterator[int]:
    """The ports of the block that starts at `first`, and then of as many more blocks as are needed."""
    while True:
        yield from range(first, first + _BLOCK)
        first = leases.enter_context(lease_ports())
