"""How fast a hunt is, how small a leak it sees, and what a snapshot costs as the server grows."""

import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import proberlib
from proberlib.waiting import pause
from tests import support

from .figure import Figure
from .runs import hunt, medians, the_release

# The default operations but for `explore` and `memcheck`, which have groups of their own.
TRIALS = "--op", "get,post,keepalive,abort,timers,reload,variety", "--ignore", "missing_locks,blocking_calls"
# From small to large: the bytes asked of malloc, and on one request in how many.
LEAKS = [(1, 100), (1, 1), (16, 1), (256, 1), (1024, 1), (2048, 1), (4096, 1), (8192, 1)]


def _hunt(location: str, *flags: str, status: int) -> Callable[[], dict[str, Any]]:
    return lambda: hunt("--location", location, *flags, status=status)


def _with_millions_of_blocks(location: str, status: int) -> tuple[float, int]:
    """The seconds, and the peak of proberlib's own process in MB."""
    flags = ["--load", support.LEAKY, "--location", location, "--http", "leaky_blocks 5000000;", *TRIALS]
    began = time.perf_counter()
    with subprocess.Popen([support.SCRIPTS / "proberlib", "hunt", *flags], stdout=subprocess.DEVNULL) as running:
        peak = 0
        while running.poll() is None:
            with suppress(OSError, TypeError):
                peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{running.pid}/status").read_text())[1])
            pause(0.05)
    if running.returncode != status:
        raise RuntimeError(f"with 5 million blocks, {location} ended with {running.returncode}")
    return time.perf_counter() - began, peak >> 10


def _smallest_caught(check: Callable[[proberlib.Server], object]) -> str:
    for size, every in LEAKS:
        with proberlib.Server.start(load=[support.LEAKY], location=f"leak malloc size={size} every={every};") as server:
            try:
                check(server)
            except proberlib.CheckFailed:
                return f"{size} B on {'every request' if every == 1 else f'1 request in {every}'}"
    return "none"


def _memcheck(location: str) -> None:
    """As many requests as the hunt sends, then the exit at which memcheck gives its verdict."""
    with tempfile.TemporaryDirectory() as folder:
        driver = "import proberlib\nserver = proberlib.Server.current()\nfor _ in range(2000):\n    server.get()\n"
        scenario = support.write_scenario(
            Path(folder, "case"), {"driver.py": driver, "nginx.conf": support.conf(location)}
        )
        done = support.command("proberlib", "run", scenario, "--valgrind", "--load", support.LEAKY, cwd=folder)
    if "definitely lost" not in done.stdout:
        raise RuntimeError(done.stdout + done.stderr)


def _snapshot_ms(requests: int = 0, **parts: object) -> tuple[float, int]:
    with tempfile.NamedTemporaryFile("w") as conf:
        conf.write(support.conf("leak malloc size=100;", **{"events": "worker_connections 1024;", **parts}))
        conf.flush()
        with proberlib.Server.start(conf.name, load=[support.LEAKY]) as server:
            for _ in range(requests):
                server.get()
            return medians(lambda: (server.get(), server.snapshot()), rounds=41)[0] * 1000, server.snapshot().workers[
                0
            ].number("heap_chunks")


def figures() -> Iterator[Figure]:
    leak = "leak malloc size=16;"
    works = _hunt("leak none;", status=0), _hunt("leak none;", *TRIALS, status=0), _hunt(leak, *TRIALS, status=1)
    with the_release() as source:
        whole, healthy, leaky, released = medians(
            *works, lambda: hunt("--location", "leak none;", status=0, source=source), rounds=7
        )
    measured = f"{whole / released:.2f}x ({whole:.1f} s against {released:.1f} s)"
    name = "a default hunt of a healthy module, against the release's"
    yield Figure(name, measured, "at most 3x", whole <= 3 * released)
    yield Figure("its trials on a leaky server, against a healthy one", f"{leaky / healthy:.2f}x", "-", None)

    plain = "--op", "get,post,keepalive,abort,reload"
    healthy, leaky = medians(_hunt("leak none;", *plain, status=0), _hunt(leak, *plain, status=1), rounds=7)
    yield Figure("the same without `variety`", f"{leaky / healthy:.2f}x", "at most 1.5x", leaky <= 1.5 * healthy)

    by_hunt = _smallest_caught(proberlib.hunt)
    by_rss = _smallest_caught(lambda server: proberlib.slope_check(server, "private_dirty", max_per_op=4))
    yield Figure("smallest `malloc` leak caught", f"hunt: {by_hunt}; the `private_dirty` slope: {by_rss}", "-", None)

    ours, theirs = medians(_hunt(leak, "--op", "get", status=1), lambda: _memcheck(leak), rounds=5)
    measured = f"{ours / theirs:.2f}x ({ours:.1f} s against {theirs:.1f} s)"
    name = "time to the line of a 16-byte leak, against memcheck over 2,000 requests"
    yield Figure(name, measured, "at most 0.5x", ours <= theirs / 2)

    for name, location, status in ("healthy", "leak none;", 0), ("leaky", leak, 1):
        took, peak = _with_millions_of_blocks(location, status)
        yield Figure(
            f"the trials with 5 million live blocks, {name}", f"{took:.0f} s, {peak} MB", "under 200 MB", peak < 200
        )

    base, chunks = _snapshot_ms()
    yield Figure(
        f"a request and a snapshot of every gauge: 1 worker, 1,024 slots, {chunks:,} heap blocks",
        f"{base:.1f} ms",
        "-",
        None,
    )
    for name, grown in (
        ("heap blocks", {"requests": 9 * chunks}),
        ("connection slots", {"events": "worker_connections 10240;"}),
        ("workers", {"workers": 10}),
    ):
        cost, _ = _snapshot_ms(**grown)
        yield Figure(f"the same with ten times the {name}", f"{cost / base:.1f}x ({cost:.1f} ms)", "-", None)
