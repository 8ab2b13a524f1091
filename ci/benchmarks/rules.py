"""A case costs the same to load and to run, however many others there are."""

import io
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from proberlib.rules.load import load
from proberlib.rules.runner import RunOptions, run_cases
from proberlib.server.server import Server
from proberlib.traffic.connection import Endpoint

from .figure import Figure

FEW, MANY = 1000, 10_000
# Linear time gives 1 and quadratic time 10.
MOST_PER_CASE = 2
CASE = r"""name case {number}
send GET /?{number} HTTP/1.1\r\nHost: prober\r\nConnection: close\r\n\r\n
expect status=200
delta pid == 0
probe_baseline pid == 0
no_error_log \[alert\]

"""


def _figure(name: str, work: Callable[[int], object]) -> Figure:
    def seconds_per_case(count: int) -> float:
        # CPU time, since a neighbour on the machine would stretch a long run more often than a short one.
        began = time.process_time()
        work(count)
        return (time.process_time() - began) / count

    # The small size goes on both sides, so that a machine that speeds up or slows down cancels out.
    before, many, after = map(seconds_per_case, (FEW, MANY, FEW))
    ratio = many / ((before + after) / 2)
    return Figure(
        f"{name}: time per case, {MANY:,} cases against {FEW:,}",
        f"{ratio:.2f}x ({many * 1000:.2f} ms of CPU a case)",
        f"at most {MOST_PER_CASE}x",
        ratio <= MOST_PER_CASE,
    )


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        for count in FEW, MANY:
            Path(folder, str(count)).write_text("".join(CASE.format(number=n) for n in range(count)))
        load([f"{folder}/{FEW}"])  # Imports and the first compilation are paid once, and not by a case.
        yield _figure("load rule files", lambda count: load([f"{folder}/{count}"]))
        cases = load([f"{folder}/{MANY}"])

    # The stub's own document is enough here, so the time is the client's and not the outside reader's.
    with Server.start() as server:
        settings = RunOptions(Endpoint(server.host, server.port), 5, error_log=str(server.error_log))

        def run(count: int) -> None:
            if run_cases(cases[:count], settings, tap := io.BytesIO(), io.BytesIO()):
                raise RuntimeError(f"cases failed, so their time means nothing: {tap.getvalue()[:300]!r}")

        yield _figure("run rule files", run)
