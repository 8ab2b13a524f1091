"""An assistant is another Python process that does part of this one's work. The two exchange pickled messages."""

from __future__ import annotations

import logging
import os
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from proberlib.process.limits import Limits
from proberlib.process.supervisor import Supervisor

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main(int(sys.argv[1]))"

T = TypeVar("T")


class Assistant:
    """The caller's side. A supervisor holds the process to the limits, and deletes all that it wrote."""

    def __init__(
        self,
        serve: Callable[[Connection, Path, T], None],
        limits: Limits,
        orders: T,
        env: Mapping[str, str] = os.environ,
        cwd: str | Path | None = None,
    ) -> None:
        """The process calls `serve` with its end of the connection, its own TMPDIR, and a copy of `orders`."""
        with ExitStack() as resources:
            self.supervisor = resources.enter_context(Supervisor(limits))
            folder = self.supervisor.make_folder("prober")
            ours, theirs = socket.socketpair()
            self.connection = resources.enter_context(Connection(ours.detach()))
            with theirs:
                job = self.supervisor.start(
                    [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                    phase="worker",
                    env={**env, "TMPDIR": str(folder)},
                    cwd=cwd,
                    stderr=2,
                    pass_fds=[theirs.fileno()],
                )
            self.pid = job.pid
            self.send((serve, folder, orders, logging.getLogger("proberlib").level))
            self._resources = resources.pop_all()

    def send(self, message: object) -> None:
        """If the process is gone, that shows when the caller next receives."""
        with suppress(ConnectionError):
            self.connection.send(message)

    def close(self) -> None:
        self._resources.close()


def main(descriptor: int) -> None:
    """The assistant's side. It ends quietly if the caller hangs up."""
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as caller, suppress(EOFError, ConnectionError):
        serve, folder, orders, log_level = caller.recv()
        logging.basicConfig(format="# %(process)d %(module)s: %(message)s")
        logging.getLogger("proberlib").setLevel(log_level)
        serve(caller, folder, orders)
