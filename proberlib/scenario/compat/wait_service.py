"""The runner's end of the FIFO through which `launcher.sh` asks it to do one of the two waits.

Even a Python that loads nothing takes a tenth as long to start as the reload that it would wait for. A shell starts ten
times as fast, but cannot use the runner's socket. So a launcher makes a FIFO for its answer, which is named after its
pid, and writes that pid to ours. Its words and its environment are read from /proc, so nothing needs quoting.

We answer at once with an empty line, and in the end with another: an outcome and, for a failure, its message as
`printf %b` reads it.
"""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from proberlib.errors import CheckFailed, ProberError
from proberlib.probe import procfs
from proberlib.process.channel import readable
from proberlib.scenario.compat.waits import WaitOutcome, wait_for_driver
from proberlib.waiting import abandoned_when

_MOST_AT_ONCE = 256
# The launcher reads its answer from this descriptor.
_LAUNCHERS_END = 3
_STOP = b"stop\n"


class WaitService:
    """`path` must lie in a folder that only we can enter: whoever writes to it can have nginx reloaded."""

    def __init__(self, path: Path) -> None:
        self._path = path
        os.mkfifo(path)
        # With both of its ends held here, a launcher never waits to open it, and we never read to its end.
        self._requests = os.open(path, os.O_RDWR)
        self._waits = ThreadPoolExecutor(_MOST_AT_ONCE, "proberlib-wait")
        self._reader = threading.Thread(target=self._take_requests, name="proberlib-waits", daemon=True)
        self._reader.start()

    def _take_requests(self) -> None:
        with open(self._requests, "rb", closefd=False) as requests:
            for line in iter(requests.readline, _STOP):
                if line.strip().isdigit():
                    self._waits.submit(self._answer, int(line))

    def _answer(self, pid: int) -> None:
        path = Path(f"{self._path}.{pid}")
        # An OSError means that the launcher has gone.
        with suppress(OSError):
            try:
                descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            finally:
                path.unlink()
            os.set_blocking(descriptor, True)
            with open(descriptor, "wb", buffering=0) as answer:
                answer.write(b"\n")
                answer.write(_carry_out(pid, descriptor))

    def close(self) -> None:
        """Call it once the helpers are swept, since it waits for the answers under way."""
        self._path.unlink(missing_ok=True)
        os.write(self._requests, _STOP)
        self._reader.join()
        self._waits.shutdown()
        os.close(self._requests)


def _carry_out(pid: int, answer: int) -> bytes:
    try:
        # In a pid namespace of its own, the launcher has told us a number that is some other process's here.
        if not os.path.samestat(os.stat(f"/proc/{pid}/fd/{_LAUNCHERS_END}"), os.fstat(answer)):
            return _line(WaitOutcome.DECLINED)
        _shell, launcher, *words = procfs.arguments(pid)
        environment = procfs.environment(pid)
    except (OSError, procfs.Gone):
        return _line(WaitOutcome.DECLINED)
    try:
        # The end of a FIFO at which one writes has an event only once it has no reader.
        with abandoned_when(lambda: bool(readable([answer], 0))):
            return _line(wait_for_driver(os.path.basename(launcher), words, environment))
    except (ProberError, CheckFailed, OSError) as error:
        return _line(WaitOutcome.FAILED, str(error))
    except Exception as error:
        # The executor would keep this to itself.
        return _line(WaitOutcome.FAILED, f"internal error: {error!r}")


def _line(outcome: WaitOutcome, message: str = "") -> bytes:
    escaped = message.encode(errors="backslashreplace").replace(b"\\", b"\\\\").replace(b"\n", b"\\n")
    return b"%s %s\n" % (outcome.value.encode(), escaped)
