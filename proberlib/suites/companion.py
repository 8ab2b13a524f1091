"""A block's Perl program, run once more beside each of its servers.

Most blocks are only data. This is for those whose Perl must act while nginx runs. The program and we take turns:

1. It runs up to the block, and then the block's `post_setup_server_root`. We boot nginx.
2. It runs the block's `init`, and calls `$RunTestHelper`. A suite may have wrapped that, say to start a server.
3. When the call comes down to the stand-in's own helper, we send the requests. Meanwhile the program works out each
   `tcp_reply` or `udp_reply` that is a function.

It is killed when its server has ended.
"""

from __future__ import annotations

import json
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from proberlib.process.launcher import Launcher
from proberlib.suites.block import Block, Skip, Value, is_function
from proberlib.suites.program import Program, as_value
from proberlib.verdict.doubts import DoubtKind

_POLL_SECONDS = 0.05


def is_needed(block: Block) -> bool:
    if block.has("init") or block.has("post_setup_server_root"):
        return True
    if is_function(block.sections.get("tcp_reply")) or is_function(block.sections.get("udp_reply")):
        return True
    return any(block.settings.get(name) for name in ("has_own_helper", "has_children", "shares_files"))


class Companion:
    """Its methods raise Skip if the program fails."""

    def __init__(self, program: Program, block: Block, prefix: Path, supervisor: Launcher) -> None:
        self._program = program
        self._stderr = prefix / "logs" / "perl.err"
        self._unread = bytearray()
        self._turn = threading.Lock()
        self.failure: Skip | None = None
        """Why it could not work out a reply."""
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_POLL_SECONDS)
        with theirs, self._stderr.open("wb") as stderr:
            self._job = program.start_for(block, supervisor, theirs.fileno(), stderr.fileno())

    def await_set_up(self) -> None:
        self._receive()

    def await_requests(self) -> dict[str, Value]:
        """Call this once nginx is ready. Returns the block's sections, which the program may have changed."""
        self._send(b"ready")
        message = self._receive()
        if message["step"] != "requests":
            raise Skip("its `$RunTestHelper` takes the place of Test::Nginx's client, so its requests are not known")
        return {name: as_value(value) for name, value in message["sections"].items()}

    def reply(self, section: str, query: bytes) -> Value:
        """For a mock server's thread, so a failure is kept and not raised."""
        with self._turn:
            if not self.failure:
                try:
                    self._send(f"{section} {query.hex()}".encode())
                    return as_value(self._receive()["reply"])
                except Skip as failure:
                    self.failure = failure
        return None

    def _send(self, line: bytes) -> None:
        # A program that is gone shows in the next `_receive`.
        with suppress(OSError):
            self._socket.settimeout(self._program.seconds)
            self._socket.sendall(line + b"\n")

    def _receive(self) -> dict[str, Any]:
        self._socket.settimeout(_POLL_SECONDS)
        deadline = time.monotonic() + self._program.seconds
        while b"\n" not in self._unread:
            if time.monotonic() > deadline:
                raise Skip(f"its Perl ran for more than {self._program.seconds:g} s beside nginx", DoubtKind.LIMIT)
            # Its children may hold the socket open, so silence alone does not show that it has ended.
            has_ended = self._job.wait(0) is not None
            data = b""
            with suppress(OSError):
                data = self._socket.recv(1 << 16)
            if has_ended and not data:
                raise self._ended()
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        message: dict[str, Any] = json.loads(line)
        if "step" not in message:
            raise self._ended()
        return message

    def _ended(self) -> Skip:
        said = self._program.last_words(self._stderr.read_text(errors="replace"))
        return Skip(f"its Perl failed beside nginx: {said or 'it ended early'}", DoubtKind.BROKEN)

    def close(self) -> None:
        self._job.sweep()
        self._socket.close()
