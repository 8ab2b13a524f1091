"""The client end of the runner's private socket. Under Yama only the runner, an ancestor, may read nginx."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

from proberlib.errors import ProberError
from proberlib.probe.snapshot import Detail, NoSnapshot, Snapshot, from_json
from proberlib.settings import Settings


def with_short_address(path: str, use: Callable[[str], None]) -> None:
    """Bind or connect to `path` by way of its folder, since an address holds only 107 bytes."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        use(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
    finally:
        os.close(folder)


class RunnerLink:
    def __init__(self, path: str) -> None:
        self._path = path

    @classmethod
    def of(cls, settings: Settings) -> RunnerLink | None:
        """None outside a scenario."""
        return cls(settings.runner_socket) if settings.runner_socket else None

    def call(self, verb: str, **arguments: object) -> Any:
        # A connection per call: there is nothing to close, and no descriptor for a child to inherit.
        try:
            with socket.socket(socket.AF_UNIX) as sock:
                with_short_address(self._path, sock.connect)
                sock.sendall(json.dumps([verb, arguments]).encode() + b"\n")
                with sock.makefile("rb") as stream:
                    reply = json.loads(stream.readline())
        except (OSError, ValueError) as error:
            raise NoSnapshot(f"the runner named by PROBER_SOCKET does not answer: {error}") from None
        if "error" in reply:
            raise (NoSnapshot if verb == "snapshot" else ProberError)(reply["error"])
        return reply["result"]

    def snapshot(
        self, names: Sequence[str] | None = None, detail: Detail = "numbers", worker: int | None = None
    ) -> Snapshot:
        return from_json(self.call("snapshot", names=names, detail=detail, worker=worker))
