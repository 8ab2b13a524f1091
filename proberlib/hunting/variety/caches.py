"""Fills a new server's caches before a mix is measured, where the trials of plain requests have shown that it has some.

Otherwise the mix would grow, a shape would get a whole trial to show that the growth stops, and the other shapes would
then fill the caches once more, at the pace of tours.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from proberlib.hunting.measure.sampler import Sample
from proberlib.hunting.operations.catalogue import PLAIN_OPERATIONS
from proberlib.verdict.observations import Observation

# Growth that ends sooner than this is over within a first tour. It is also how many each worker gets between two looks.
_FEW_REQUESTS = 50


def are_shown_by(observations: Sequence[Observation]) -> bool:
    """Where a plain request leaks, the growth would never end."""
    plain = [seen for seen in observations if seen.label.operation in PLAIN_OPERATIONS]
    if any(seen.findings for seen in plain):
        return False
    return any(settled.by_ops >= _FEW_REQUESTS for seen in plain for settled in seen.quiet.settled)


def fill(send: Callable[[], object], look: Callable[[], Sample], workers: int, settle: int, seconds: float) -> None:
    """Send until no gauge rises any more. Each worker gets at most about `settle` requests."""
    deadline, before = time.monotonic() + seconds, look()
    for _ in range(0, settle, _FEW_REQUESTS):
        for _ in range(_FEW_REQUESTS * workers):
            if time.monotonic() > deadline:
                return
            send()
        after = look()
        if not after.above(before):
            return
        before = after
