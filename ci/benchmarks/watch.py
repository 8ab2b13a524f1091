"""What a watch costs a busy server and a large one, how soon it sees a small leak, and whether it cries wolf."""

import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from unittest import mock

import proberlib
from proberlib.probe import activity, procfs
from proberlib.probe.memory import Memory
from proberlib.waiting import pause
from tests import support
from tests.accounting import hoards
from tests.watching.cases import HEALTHY, Case, busy, repeating, start

from .figure import Figure
from .memory import LUA
from .runs import peak_megabytes

PAIRS, WATCHES, LEAKS, SECONDS = 60, 50, 5, 8
_START_UP_SECONDS = 1
LARGE_SECONDS = 60
# The request that fills the worker, and the keywords of its server.
LARGE = {
    "1.5 million Lua sessions": ("ready", LUA),
    "5 million heap blocks": ("list?count=5000000&size=190", {}),
    "100,000 timers": ("timers?count=100000&size=200", {}),
}


def _throughput(memory: Memory) -> float:
    before, began = activity.served(memory), time.perf_counter()
    pause(1)
    return (activity.served(memory) - before) / (time.perf_counter() - began)


def _share_kept(server: proberlib.Server, case: Case) -> float:
    """Throughput drifts, so one watch is stopped and continued in turn, a second at a time, under one `ab`."""
    worker, shares = server.snapshot("pid").workers[0].pid, []
    command = [support.SCRIPTS / "proberlib", "watch", str(server.pid)]
    with (
        busy(server, case, 3 * PAIRS),
        closing(Memory(worker)) as memory,
        subprocess.Popen(command, stdout=subprocess.PIPE) as watching,
    ):
        try:
            pause(_START_UP_SECONDS)
            for _ in range(PAIRS):
                watched = _throughput(memory)
                watching.send_signal(signal.SIGSTOP)
                shares.append(watched / _throughput(memory))
                watching.send_signal(signal.SIGCONT)
        finally:
            watching.kill()
    return statistics.median(shares)


def _watch(case: Case, folder: Path, tls: dict[str, str]) -> subprocess.CompletedProcess[str]:
    with start(case, folder, tls) as server, busy(server, case):
        return support.command("proberlib", "watch", server.pid, "--for", SECONDS)


def large_worker(name: str, folder: Path) -> Figure:
    """The worker is healthy, and never sleeps for long, so no reading can be used twice."""
    request, keywords = LARGE[name]
    with mock.patch.dict(os.environ, PROBER_TIMEOUT_SCALE="20"), hoards.start(folder, request, **keywords) as server:
        size = procfs.anonymous_kb(hoards.worker_of(server)) >> 10
        command = [support.SCRIPTS / "proberlib", "watch", str(server.pid), "--for", str(LARGE_SECONDS)]
        with repeating(lambda: server.get("/ready")):
            began = time.perf_counter()
            with subprocess.Popen([*command, "--json", folder / "large.json"], stdout=subprocess.DEVNULL) as watching:
                megabytes, usage = peak_megabytes(watching.pid), os.wait4(watching.pid, 0)[2]
            taken = time.perf_counter() - began
    report = json.loads((folder / "large.json").read_text())
    share = (usage.ru_utime + usage.ru_stime) / taken
    trends = {row["gauge"]: row["trend"] for row in report["watch"]["gauges"] if row["process"] == "worker"}
    is_sound = not report["findings"] and trends["fds"] == "flat"
    too_costly = ", ".join(report["not_measured"]) or "none"
    return Figure(
        f"`--for {LARGE_SECONDS}` on a worker of {size} MiB with {name}",
        f"{taken:.0f} s, {share:.1%} of a core, {megabytes} MiB; {report['verdict']}; too costly: {too_costly}",
        "5% over time, 10% of a core, 300 MiB; no finding",
        taken <= 1.05 * LARGE_SECONDS and share <= 0.1 and megabytes <= 300 and is_sound,
    )


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tls, case = support.tls_parts(folder), HEALTHY["static"]
        with start(case, folder) as server:
            kept = _share_kept(server, case)
        yield Figure("throughput under `ab` while watched", f"{kept:.1%}", "at least 95%", kept >= 0.95)

        yield from (large_worker(kind, folder) for kind in LARGE)

        runs = [_watch(Case("leak malloc size=16;"), folder, tls) for _ in range(LEAKS)]
        caught = sum(done.returncode == 1 and "blocks of 32 bytes" in done.stdout for done in runs)
        yield Figure(f"16 bytes a request, caught in {SECONDS} s", f"{caught} of {LEAKS}", "all", caught == LEAKS)

        statuses: Counter[int] = Counter()
        for case in itertools.islice(itertools.cycle(HEALTHY.values()), WATCHES):
            statuses[(done := _watch(case, folder, tls)).returncode] += 1
            if done.returncode:
                print(f"{case}:\n{done.stdout}{done.stderr}", file=sys.stderr, flush=True)
        measured = f"{statuses[1]} ({statuses[0]} flat, {statuses[2]} too little to tell)"
        yield Figure(f"false alarms in {WATCHES} healthy watches", measured, "0", not statuses[1])
