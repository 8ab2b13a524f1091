"""Turns gauges that kept growing into findings with evidence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from proberlib.hunting.measure.judge import Conviction
from proberlib.hunting.measure.sampler import GAUGES, Sample
from proberlib.probe.evidence import LOST, Leftover, in_words, left_behind
from proberlib.probe.gauges import WATCHED
from proberlib.probe.snapshot import Item
from proberlib.verdict.findings import BlockFate, Finding, Key, Label

# The cycle pool grows by blocks of this size, which it takes from the heap. Other pools' are seldom larger.
_POOL_BLOCK = 16400


def convict(
    label: Label, conviction: Conviction, *, reloads: bool = False, thorough: bool = False, is_reported: bool = True
) -> list[Finding]:
    """One finding for each gauge, but for those that grew only as the effect of another.

    If that other leak may be excused, a second one could pass for its effect. So `thorough` leaves it to the tracer.
    Findings that are not reported only lead to other trials, and need not say what holds the blocks.
    """
    keys, first, last, is_provisional = conviction
    findings = []
    for key in sorted(keys, key=lambda key: (GAUGES.index(key.gauge), key.process)):
        # New workers are forked from the master, with its leak and that leak's effects.
        sources = (key.gauge, *WATCHED[key.gauge].effect_of)
        if reloads and key.process == "worker" and any(Key("master", gauge) in keys for gauge in sources):
            continue
        suspects = Suspects(key.process, {other.gauge for other in keys if other.process == key.process}, first, last)
        is_left_to_the_tracer = thorough and not WATCHED[key.gauge].is_opaque
        if is_left_to_the_tracer or not suspects.is_effect(key.gauge):
            facts = suspects.facts(key.gauge)
            # A provisional finding is kept only as one more sighting of a cause whose blocks were looked into before.
            if is_reported and not is_provisional:
                facts = suspects.with_their_fate(key.gauge, facts)
            ops = last.ops - first.ops
            finding = label.growth(key, suspects.gained(key.gauge), ops, in_words(facts), _contents(facts))
            findings.append(replace(finding, fate=fate_in(facts)))
    return findings


def _contents(facts: Sequence[Leftover]) -> list[str]:
    return in_words(fact for fact in facts if fact.item.kind.endswith((" text", "lua table")))


def fate_in(facts: Sequence[Leftover]) -> BlockFate | None:
    fates = [fact for fact in facts if fact.item.kind == "heap fate"]
    if not fates:
        return None
    commonest = next(fact for fact in facts if fact.item.kind == "heap")
    return BlockFate(int(commonest.item.label), in_words(fates)[0], is_lost=fates[0].item.note == LOST)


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

    def with_their_fate(self, gauge: str, facts: Sequence[Leftover]) -> list[Leftover]:
        """Adds whether the commonest new blocks are lost or held. This reads the processes' whole heaps once more."""
        blocks = [fact for fact in facts if fact.item.kind == "heap"]
        if not blocks:
            return list(facts)
        from proberlib.accounting.growth import fate_of_blocks

        (_, size, _), gained = blocks[0]
        fate = fate_of_blocks([one.pid for one in self.last.processes(Key(self.process, gauge))], int(size), gained)
        if fate is None:
            return list(facts)
        which = "the new blocks" if len(blocks) == 1 else f"the new blocks of {size} bytes"
        place = facts.index(blocks[-1]) + 1
        return [*facts[:place], Leftover(Item("heap fate", which, fate), gained), *facts[place:]]

    def is_effect(self, gauge: str) -> bool:
        if gauge not in WATCHED:
            return False
        if any(cause in self.gauges for cause in WATCHED[gauge].effect_of):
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


def between_crashes(label: Label, samples: Sequence[Sample]) -> list[Finding]:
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
    return convict(label, Conviction(frozenset(keys), longest[1], longest[-1]))
