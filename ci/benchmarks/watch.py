"""What a watch costs a busy server, how soon it sees a small leak, and whether it cries wolf."""

import itertools
import re
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import proberlib
from proberlib.waiting import pause
from tests import support
from tests.watching.cases import HEALTHY, Case, ab, busy, start

from .figure import Figure

PAIRS, WATCHES, LEAKS, SECONDS = 15, 50, 5, 8
_START_UP_SECONDS = 1


def _throughput(server: proberlib.Server, case: Case) -> float:
    done = support.command(*ab(server, case, 3), env=support.WITH_LIBRARIES)
    return float(re.search(r"Requests per second: +([\d.]+)", done.stdout)[1])


def _share_kept(server: proberlib.Server, case: Case) -> float:
    """Against the runs just before and after, since throughput drifts."""
    before = _throughput(server, case)
    with subprocess.Popen(
        [support.SCRIPTS / "proberlib", "watch", str(server.pid)], stdout=subprocess.PIPE
    ) as watching:
        try:
            pause(_START_UP_SECONDS)
            watched = _throughput(server, case)
        finally:
            watching.kill()
    return 2 * watched / (before + _throughput(server, case))


def _watch(case: Case, folder: Path, tls: dict[str, str]) -> subprocess.CompletedProcess[str]:
    with start(case, folder, tls) as server, busy(server, case):
        return support.command("proberlib", "watch", server.pid, "--for", SECONDS)


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tls, case = support.tls_parts(folder), HEALTHY["static"]
        with start(case, folder) as server:
            kept = statistics.median(_share_kept(server, case) for _ in range(PAIRS))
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
