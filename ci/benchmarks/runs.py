"""Runs `proberlib hunt` for the groups that time it."""

import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests import support

from .timing import seconds


def hunt(*arguments: object, status: int, cwd: Path | None = None) -> dict[str, Any]:
    """The JSON report. Raises if the hunt ends in another way than `status`."""
    with tempfile.NamedTemporaryFile() as report:
        done = support.command(
            "proberlib", "hunt", *arguments, "--load", support.LEAKY, "--json", report.name, cwd=cwd, timeout=600
        )
        if done.returncode != status:
            raise RuntimeError(done.stdout + done.stderr)
        return json.load(report)


def medians(*works: Callable[[], object], rounds: int) -> list[float]:
    """They take turns, so that a busy moment slows all alike."""
    timed = [[seconds(work) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*timed, strict=True)]
