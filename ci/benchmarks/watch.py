"""What a watch costs a busy server, how soon it sees a small leak, and whether it cries wolf."""

import itertools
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

import proberlib
from proberlib.probe import activity
from proberlib.probe.memory import Memory
from proberlib.waiting import pause
from tests import support
from tests.watching.cases import HEALTHY, Case, busy, start

from .figure import Figure

PAIRS, WATCHES, LEAKS, SECONDS = 60, 50, 5, 8
_START_UP_SECONDS = 1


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


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tls, case = support.tls_parts(folder), HEALTHY["static"]
        with start(case, folder) as server:
            kept = _share_kept(server, case)
        yield Figure("throughput under `ab` while watched", f"{kept:.1%}", "at least 95%", kept >= 0.95)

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
