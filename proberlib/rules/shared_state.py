"""`quiesce` and `zone_invariant`: judging what several workers share."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from itertools import pairwise

from proberlib.errors import CheckFailed
from proberlib.probe.snapshot import ProcessSnapshot, Source
from proberlib.rules.comparisons import double, holds, want
from proberlib.rules.model import Invariant, Quiesce
from proberlib.waiting import pause

QUIESCE_SECONDS = 0.02
# Modules report a counter that is unknown, or has wrapped below zero, as a negative or huge number.
MAX_READING = 2**31 - 2


def quiesce(source: Source, rule: Quiesce) -> None:
    """Raises CheckFailed unless two readings in a row agree in time."""

    def read() -> float:
        try:
            return source.snapshot([rule.path]).answering.number(rule.path)
        except CheckFailed as error:
            raise CheckFailed(f"quiesce {rule.path}: {error}") from None

    # Not wait_until: readings that follow each other at once would agree by chance.
    deadline = time.monotonic() + rule.ms / 1000
    previous = read()
    while True:
        pause(QUIESCE_SECONDS)
        began = time.monotonic()
        if (current := read()) == previous:
            return
        if began >= deadline:
            raise CheckFailed(f"quiesce {rule.path}: still changing after {rule.ms} ms")
        previous = current


def invariant_failures(source: Source, invariants: Sequence[Invariant], count: int) -> Iterator[str]:
    paths = [invariant.path for invariant in invariants]
    workers = [source.snapshot(paths).answering for _ in range(count)]
    for invariant in invariants:
        try:
            _check(invariant, workers)
        except CheckFailed as error:
            yield f"zone_invariant {invariant.form} {invariant.path}: {error}"


def _check(invariant: Invariant, workers: Sequence[ProcessSnapshot]) -> None:
    readings = [double(worker.number(invariant.path)) for worker in workers]
    for number, reading in enumerate(readings, 1):
        if not 0 <= reading <= MAX_READING:
            raise CheckFailed(f"reading {number} is {reading:g}, outside 0 to {MAX_READING}")
    if invariant.last:
        if not holds(readings[-1], invariant.last):
            raise CheckFailed(f"have {readings[-1]:g}, {want(invariant.last)}")
        return
    for number, (previous, reading) in enumerate(pairwise(readings), 2):
        if reading < previous or (invariant.form == "coherent" and reading != previous):
            raise CheckFailed(f"reading {number} of {len(readings)} is {reading:g}, after {previous:g}")
