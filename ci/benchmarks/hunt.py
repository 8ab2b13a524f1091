"""How fast a hunt is, how small a leak it sees, and what a snapshot costs as the server grows."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import proberlib
from tests import support

from .figure import Figure
from .timing import seconds

# From small to large: the bytes asked of malloc, and on one request in how many.
LEAKS = [(1, 100), (1, 1), (16, 1), (256, 1), (1024, 1), (2048, 1), (4096, 1), (8192, 1)]


def _median_seconds(work: Callable[[], object], rounds: int) -> float:
    return statistics.median(seconds(work) for _ in range(rounds))


def _hunt(location: str, *flags: str, status: int) -> None:
    done = support.command("proberlib", "hunt", "--load", support.LEAKY, "--location", location, *flags)
    if done.returncode != status:
        raise RuntimeError(done.stdout + done.stderr)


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
            return _median_seconds(server.snapshot, 41) * 1000, server.snapshot().workers[0].number("heap_chunks")


def figures() -> Iterator[Figure]:
    healthy = _median_seconds(lambda: _hunt("leak none;", status=0), 5)
    yield Figure("a default hunt of a healthy server", f"{healthy:.1f} s", "within 5 s", healthy <= 5)

    by_hunt = _smallest_caught(proberlib.hunt)
    by_rss = _smallest_caught(lambda server: proberlib.slope_check(server, "private_dirty", max_per_op=4))
    yield Figure("smallest `malloc` leak caught", f"hunt: {by_hunt}; the `private_dirty` slope: {by_rss}", "-", None)

    leak = "leak malloc size=16;"
    ours = _median_seconds(lambda: _hunt(leak, "--op", "get", status=1), 5)
    theirs = _median_seconds(lambda: _memcheck(leak), 3)
    measured = f"{ours / theirs:.2f}x ({ours:.1f} s against {theirs:.1f} s)"
    yield Figure("time to verdict on a 16-byte leak, against memcheck over 2,000 requests", measured, "-", None)

    base, chunks = _snapshot_ms()
    yield Figure(
        f"a snapshot of every gauge: 1 worker, 1,024 slots, {chunks:,} heap blocks", f"{base:.1f} ms", "-", None
    )
    for name, grown in (
        ("heap blocks", {"requests": 9 * chunks}),
        ("connection slots", {"events": "worker_connections 10240;"}),
        ("workers", {"workers": 10}),
    ):
        cost, _ = _snapshot_ms(**grown)
        yield Figure(f"the same with ten times the {name}", f"{cost / base:.1f}x ({cost:.1f} ms)", "-", None)
