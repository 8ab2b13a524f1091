"""Runs `proberlib hunt` for the groups that time it."""

import compileall
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from proberlib.probe import procfs
from proberlib.waiting import pause
from tests import support

from .timing import seconds

RELEASE = "c56d3f6"


def hunt(*arguments: object, status: int, cwd: Path | None = None, source: Path | None = None) -> dict[str, Any]:
    """The JSON report. Raises if the hunt ends in another way than `status`. `source` holds another proberlib."""
    env = {"PYTHONPATH": str(source)} if source else {}
    with tempfile.NamedTemporaryFile() as report:
        flags = ["--load", support.LEAKY, "--json", report.name]
        done = support.command("proberlib", "hunt", *arguments, *flags, cwd=cwd, env=env, timeout=1800)
        if done.returncode != status:
            raise RuntimeError(done.stdout + done.stderr)
        return json.load(report)


@contextmanager
def the_release() -> Iterator[Path]:
    """A folder with the released source, from this clone's history."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASE, "proberlib"], cwd=support.ROOT, capture_output=True)
        if archive.returncode:
            raise RuntimeError(f"this needs a clone that has commit {RELEASE}: {archive.stderr.decode()}")
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        compileall.compile_dir(folder, quiet=1)
        yield Path(folder)


def peak_megabytes(pid: int) -> int:
    """Waits until that child of ours has exited, and does not reap it.

    The kernel's figure at the exit would include the size of this process at the fork, and of the child's descendants.
    """
    peak = 0
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if kilobytes := procfs.status_field(pid, "VmHWM"):
            peak = int(kilobytes.split()[0])
        pause(0.02)
    return peak >> 10


def medians(*works: Callable[[], object], rounds: int) -> list[float]:
    """They take turns, so that a busy moment slows all alike."""
    timed = [[seconds(work) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*timed, strict=True)]
