"""Turns gauges that kept growing into findings with evidence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from proberlib.hunting.findings import Finding, Key
from proberlib.hunting.results import Trial
from proberlib.hunting.sampler import GAUGES, Sample
from proberlib.probe.evidence import Leftover, left_behind
from proberlib.probe.gauges import WATCHED
from proberlib.probe.snapshot import Item

# The cycle pool grows by blocks of this size, which it takes from the heap. Other pools' are seldom larger.
_POOL_BLOCK = 16400
# A gauge that grows beside one of these tells nothing more.
_EFFECT_OF = {
    "cycle_used": ("cycle_cleanup", "cycle_large"),
    "pool_bytes": ("connections_used",),
    "heap_bytes": ("heap_chunks",),
    "mapped_other_kb": ("threads",),
    "arena_kb": ("heap_chunks", "heap_bytes", "mapped_kb"),
}


def convict(
    trial: Trial, keys: Collection[Key], first: Sample, last: Sample, *, reloads: bool = False, thorough: bool = False
) -> list[Finding]:
    """One finding for each cause, as far as causes can be told from their effects.

    A cause may be accepted, and another leak may pass for its effect. So `thorough` leaves that to the tracer.
    """
    ops = last.ops - first.ops
    findings = []
    for key in sorted(keys, key=lambda key: (GAUGES.index(key.gauge), key.process)):
        # New workers are forked from the master, with its leak and that leak's effects.
        sources = (key.gauge, *_EFFECT_OF.get(key.gauge, ()))
        if reloads and key.process == "worker" and any(Key("master", gauge) in keys for gauge in sources):
            continue
        suspects = Suspects(key.process, {k.gauge for k in keys if k.process == key.process}, first, last)
        if (thorough and key.gauge != "arena_kb") or not suspects.is_effect(key.gauge):
            findings.append(trial.finding(key, suspects.gained(key.gauge), suspects.facts(key.gauge), ops))
    return findings


class Suspects(NamedTuple):
    """The gauges that kept growing in the workers, or in the master."""

    process: str
    gauges: Collection[str]
    first: Sample
    last: Sample

    def gained(self, gauge: str) -> int:
        key = Key(self.process, gauge)
        return sum(self.last.values.get(key, ())) - sum(self.first.values.get(key, ()))

    def facts(self, gauge: str) -> list[Leftover]:
        key = Key(self.process, gauge)
        amount = [Leftover(Item("amount", gauge), self.gained(gauge))] if WATCHED[gauge].amount else []
        return amount + left_behind(self.first.processes(key), self.last.processes(key), [gauge])

    def is_effect(self, gauge: str) -> bool:
        if any(cause in self.gauges for cause in _EFFECT_OF.get(gauge, ())):
            return True
        if gauge == "pool_bytes":
            return "heap_chunks" in self.gauges and not self._old_pools_fill()
        return gauge.startswith("heap_") and self._pools_took_the_heap()

    def _old_pools_fill(self) -> bool:
        """Not so if whole pools are lost, or a pool gains only the links to its large allocations."""
        filled = sum(number for item, number in self.facts("pool_bytes") if item.label)
        return filled > 0 and self.gained("heap_bytes") <= 16 * filled

    def _pools_took_the_heap(self) -> bool:
        taken = 0.0
        if "cycle_used" in self.gauges and "cycle_large" not in self.gauges:
            taken += 1.1 * self.gained("cycle_used")
        if "pool_bytes" in self.gauges and not self.is_effect("pool_bytes"):
            # Small blocks lose more to their headers and their unused ends.
            taken += 1.5 * self.gained("pool_bytes")
        slack = 2 * _POOL_BLOCK * len(self.last.processes(Key(self.process, "heap_bytes")))
        return taken > 0 and self.gained("heap_bytes") <= taken + slack


def between_crashes(trial: Trial, samples: Sequence[Sample]) -> list[Finding]:
    """From a sample after each operation: what rises again and again within the lives of the workers."""
    lives: list[list[Sample]] = [[samples[0]]]
    for earlier, later in pairwise(samples):
        if [worker.pid for worker in earlier.snapshot.workers] != [worker.pid for worker in later.snapshot.workers]:
            lives.append([])
        lives[-1].append(later)

    rises: Counter[Key] = Counter()
    for life in lives:
        within = Counter(key for earlier, later in pairwise(life) for key in later.above(earlier))
        # A worker's first request may set up anything, so the first rise of each life is forgiven.
        rises.update({key: count - 1 for key, count in within.items()})
    steps = len(samples) - len(lives)
    longest = max(lives, key=len)
    if len(longest) < 3:
        return []
    keys = [key for key in longest[-1].above(longest[1]) if rises[key] >= max(5, steps / 3)]
    return convict(trial, keys, longest[1], longest[-1])
