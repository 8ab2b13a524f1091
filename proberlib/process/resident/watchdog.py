"""Bounding memory without a cgroup: by sampling the whole tree, and by RLIMIT_AS on top of that."""

from __future__ import annotations

import resource
import time
from contextlib import suppress

import psutil

from proberlib.process.light import signal
from proberlib.process.resident import tree
from proberlib.process.resident.mechanism import Mechanism
from proberlib.process.resident.spawn import tighter

# Bytes a second that an allocator reaches with huge pages. The next sample comes before it could cross.
_FASTEST_GROWTH = 12 << 30
_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 0.002, 0.05
# PSS takes a walk of the page tables, so unless the limit is in sight it gets a tenth of our time.
_PSS_REST = 9


def _resident(parents: dict[int, int]) -> dict[int, tuple[int, int]]:
    """For each address space, its resident bytes and how many of them are anonymous."""
    seen = {}
    for pid in parents:
        with suppress(psutil.Error):
            seen[pid] = psutil.Process(pid).memory_info()
    return {
        pid: (info.rss, info.rss - getattr(info, "shared", info.rss))
        for pid, info in seen.items()
        # Between vfork and exec a child shows its parent's very figures, and its PSS is not halved.
        if info != seen.get(parents[pid])
    }


def _proportional(pid: int, resident: int) -> int:
    try:
        return int(getattr(psutil.Process(pid).memory_full_info(), "pss", resident))
    except psutil.AccessDenied:
        return resident
    except psutil.Error:
        return 0


class Watchdog(Mechanism):
    """Polls RSS, which is cheap but counts shared pages once per process, and convicts only on PSS."""

    name = "watchdog"

    def __init__(self, limit: int, note: str) -> None:
        super().__init__(note)
        self._limit = limit
        self._peak = 0
        self._pss = 0
        self._rss_at_pss: dict[int, int] = {}
        self._pss_due = 0.0

    def exceeded(self, keepers: set[int]) -> bool:
        if self._peak <= self._limit:
            parents = tree.descendants(keepers)
            self._sample(parents)
            if self._peak > self._limit:
                # Growth ends here, and no parent lives to turn its child's death into a clean exit.
                for pid in parents:
                    tree.send(pid, signal.SIGSTOP)
        return self._peak > self._limit

    def _sample(self, parents: dict[int, int]) -> None:
        began = time.process_time()
        sizes = _resident(parents)
        cost = time.process_time() - began
        rss = {pid: size for pid, (size, _) in sizes.items()}
        self._peak = max([self._peak, *(anonymous for _, anonymous in sizes.values())])
        growth = sum(max(0, size - self._rss_at_pss.get(pid, 0)) for pid, size in rss.items())
        estimate = min(sum(rss.values()), self._pss + growth)
        # Writing to pages shared since a fork raises PSS and leaves RSS as it was, hence the routine look.
        at_stake = self._peak if self.measures_peak else self._limit
        routine = sum(rss.values()) > at_stake and time.monotonic() >= self._pss_due
        if self._peak <= self._limit and (estimate > self._limit or routine):
            estimate = self._measure_pss(parents, rss)
        headroom_s = (self._limit - estimate) / _FASTEST_GROWTH
        longest_s = _LONGEST_INTERVAL_S if self.measures_peak else 1.0
        self.interval = max(_SHORTEST_INTERVAL_S, cost, min(headroom_s, longest_s))

    def _measure_pss(self, parents: dict[int, int], rss: dict[int, int]) -> int:
        began = time.process_time()
        shares = {pid: _proportional(pid, size) for pid, size in rss.items()}
        # One that exits or execs meanwhile hands its share to those read after it: count that only once.
        self._pss = sum(min(shares.get(pid, 0), size) for pid, (size, _) in _resident(parents).items())
        self._rss_at_pss = rss
        self._pss_due = time.monotonic() + (time.process_time() - began) * _PSS_REST
        self._peak = max(self._peak, self._pss)
        return self._pss

    def report(self) -> dict[str, object]:
        exceeded = self._peak > self._limit
        return {"limit": self._limit, "mechanism": self.name, "peak": self._peak or None, "exceeded": exceeded}


class AddressLimit(Watchdog):
    """RLIMIT_AS stops one process at once; the watchdog stops many that are each under it."""

    name = "rlimit"

    def limit_this_process(self) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (tighter(soft, self._limit), tighter(hard, self._limit)))
