"""A hunt neither misses a planted leak nor convicts a healthy server."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tests import support
from tests.hunting.cases import HEALTHY, LEAKS, Case, conf_for, is_found

from .figure import Figure
from .load import count_under_load

RUNS = 20


def _attempt(tls: dict[str, str], run: tuple[Case, int]) -> str | None:
    case, workers = run
    with tempfile.TemporaryDirectory() as folder, conf_for(case, Path(folder), workers, tls) as arguments:
        only = ["--op", case.op] if case.gauge else []
        done = support.command("proberlib", "hunt", *arguments, *only, "--json", "r.json", cwd=folder, timeout=600)
        report = json.loads(Path(folder, "r.json").read_text()) if done.stdout else None
    is_right = report and (is_found(case, report) if case.gauge else report["verdict"] == "clean")
    return None if is_right else done.stdout + done.stderr


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        attempt = partial(_attempt, support.tls_parts(Path(folder)))
        for what, cases in (("planted leaks found and named", LEAKS), ("healthy servers clean", HEALTHY)):
            runs = [(case, workers) for case in cases.values() for workers in (1, 4)] * RUNS
            # The hunts themselves keep every core busy.
            right, load = count_under_load(attempt, runs, spinners=0)
            name = f"{what}: {len(cases)} kinds, with 1 and 4 workers, {RUNS} runs each"
            yield Figure(name, f"{right} of {len(runs)} ({load})", "all", right == len(runs))
