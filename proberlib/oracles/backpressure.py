"""A client that keeps sending requests but never reads, until the worker's write blocks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from proberlib.errors import CheckFailed
from proberlib.probe import procfs, sockets
from proberlib.server.server import Server, target_of
from proberlib.traffic.request import build_request
from proberlib.waiting import wait_until

_RECEIVE_BUFFER = 2048
_BATCH = 50
_MAX_REQUESTS = 100_000
_BLOCK_SECONDS = 5


class Stalled(NamedTuple):
    requests: int
    unsent: int
    """Bytes that wait in the worker's socket."""


@contextmanager
def stall_reader(server: Server, path: str = "/") -> Iterator[Stalled]:
    """Run the block while a worker is seen to wait for room to write; then the client goes away unread."""
    target = target_of(server)
    workers = [worker.pid for worker in target.snapshot(["pid"]).workers]
    # Pipelining fills the socket with replies of any size, so it needs nothing of the module but keep-alive.
    batch, sent = build_request(path, keep_alive=True) * _BATCH, 0

    with target.endpoint.connect(target.timeout, rcvbuf=_RECEIVE_BUFFER) as client:
        our_port = client.getsockname()[1]

        def unsent_in_blocked_worker() -> int:
            nonlocal sent
            for pid in workers:
                if blocked := sockets.awaiting_room(pid):
                    table = sockets.tcp_sockets(pid)
                    ours = [table[name] for name in blocked & table.keys() if table[name].peer_port == our_port]
                    if ours and ours[0].unsent:
                        return ours[0].unsent
            if sent < _MAX_REQUESTS:
                with suppress(TimeoutError):
                    client.sendall(batch)
                    sent += _BATCH
            return 0

        try:
            unsent = wait_until(unsent_in_blocked_worker, _BLOCK_SECONDS * target.scale)
        except procfs.Gone as gone:
            raise CheckFailed(f"worker {gone} died under the pressure") from None
        except ConnectionError:
            unsent = 0
        if not unsent:
            raise CheckFailed(
                f"the worker's write never blocked in {sent} pipelined requests; it needs keep-alive, "
                "a high keepalive_requests and a small buffer such as `listen ... sndbuf=4k`"
            )
        yield Stalled(sent, unsent)
