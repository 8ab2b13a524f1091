"""Turns gauges that kept growing into findings with evidence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise

from proberlib.hunting.findings import Finding, Key
from proberlib.hunting.results import Trial
from proberlib.hunting.sampler import GAUGES, Sample
from proberlib.probe.evidence import Leftover, left_behind
from proberlib.probe.gauges import WATCHED
from proberlib.probe.snapshot import Item

# A cycle pool grows by blocks of this size, which it takes from the heap.
_POOL_BLOCK = 16400


def convict(
    trial: Trial, keys: Collection[Key], first: Sample, last: Sample, *, reloads: bool = False
) -> list[Finding]:
    """One finding for each cause, as far as causes can be told from their effects."""
    growth = {key: sum(last.values[key]) - sum(first.values[key]) for key in keys}
    ops = last.ops - first.ops

    def is_effect(key: Key) -> bool:
        def grew(gauge: str) -> int:
            return growth.get(Key(key.process, gauge), 0)

        # New workers are forked from the master, leak and all.
        if reloads and key.process == "worker" and Key("master", key.gauge) in growth:
            return True
        if key.gauge == "cycle_used":
            return bool(grew("cycle_cleanup") or grew("cycle_large"))
        if key.gauge.startswith("heap_") and grew("cycle_used") and not grew("cycle_large"):
            heap = Key(key.process, "heap_bytes")
            gained = sum(last.values.get(heap, ())) - sum(first.values.get(heap, ()))
            if gained <= 1.1 * grew("cycle_used") + 2 * _POOL_BLOCK * len(last.values[key]):
                return True
        return key.gauge == "heap_bytes" and bool(grew("heap_chunks"))

    findings = []
    for key in sorted(keys, key=lambda key: (GAUGES.index(key.gauge), key.process)):
        if not is_effect(key):
            facts = [Leftover(Item("amount", key.gauge), growth[key])] if WATCHED[key.gauge].amount else []
            facts += left_behind(first.processes(key), last.processes(key), [key.gauge])
            findings.append(trial.finding(key, growth[key], facts, ops))
    return findings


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
