"""Some gauges of one process that are read together: the job that reads them, and the jobs that name what grew."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby

from proberlib.hunting.measure.sampler import Sample
from proberlib.hunting.measure.suspects import Suspects
from proberlib.probe import procfs
from proberlib.probe.evidence import Leftover
from proberlib.probe.gauges import WATCHED
from proberlib.probe.snapshot import Detail, ProcessSnapshot, Snapshot
from proberlib.verdict.findings import Key
from proberlib.watching import budget
from proberlib.watching.budget import TimedJob
from proberlib.watching.floors import Trend
from proberlib.watching.readings import ZONE, Look, ProcessReader, gauge_of

# A group of leftovers that is this many times smaller than the largest is put down to requests in flight.
_IN_FLIGHT = 20
_BLOCKS = "heap_chunks"


class GaugeGroup:
    """Naming takes three steps, each a job of its own, so that one which costs too much spoils no earlier one.

    An inventory is listed, what it has gained over the first one is named, and the fate of new heap blocks is found.
    """

    def __init__(
        self, names: Sequence[str], reader: ProcessReader, detail: Detail, record: Callable[[Look], object]
    ) -> None:
        self.names = names
        self.reading = TimedJob(lambda: self._read("numbers"))
        self.latest = Look({})
        self.growing: Mapping[str, Trend] = {}
        self.facts: dict[str, Sequence[Leftover]] = {}
        self.next_step: TimedJob | None = None
        self._listing, self._naming, self._finding_fate = map(TimedJob, (self._list, self._name, self._find_fate))
        self._reader, self._detail, self._record = reader, detail, record
        self._early: ProcessSnapshot | None = None
        self._late: ProcessSnapshot | None = None
        self._named_at_look = 0
        self._read_at_switches: int | None = None

    def is_as_last_read(self, status: procfs.Status) -> bool:
        """A process that has slept since, as a master mostly has, is as it was."""
        return status.state == "S" and status.threads == 1 and status.switches == self._read_at_switches

    def ask_for_first_inventory(self) -> None:
        if self._early is None and any(isinstance(value, int) for value in self.latest.values.values()):
            self._ask_for_inventory()

    def ask_for_names(self, looks: int) -> None:
        """A worker may be gone at any time, so what grows is named early, and again as the watch gets longer."""
        has_new = not self.growing.keys() <= self.facts.keys()
        if self.next_step is None and (has_new or looks >= 2 * self._named_at_look):
            self._named_at_look = looks
            self._ask_for_inventory()

    def _ask_for_inventory(self) -> None:
        self._listing.allowance = max(self._listing.allowance, self.reading.allowance)
        self.next_step = self._listing

    def name_now(self, allowance: float) -> float:
        """For the end of a watch. Returns the CPU time that it took. If it costs too much, earlier names stand."""
        steps = self._listing, self._naming, self._finding_fate
        is_named = self.growing.keys() <= self.facts.keys()
        if is_named and sum(step.cost for step in steps) > allowance / 4:
            return 0
        if self._early is not None and max(self.reading.cost, self._listing.cost) < allowance / 2:
            self.next_step = self._listing
        spent = 0.0
        for step in steps:
            if step is self.next_step and step.cost < allowance - spent:
                spent += budget.attempt(step.work, allowance - spent)[1]
        return spent

    def _read(self, detail: Detail) -> Look | None:
        pid = self._reader.pid
        try:
            before = procfs.status(pid)
            look = self._reader.look(self.names, detail)
            # One that has just died reads as empty, and raises here.
            after = procfs.status(pid)
        except procfs.Gone:
            return None
        is_undisturbed = before.state == after.state == "S" and before.switches == after.switches
        self._read_at_switches = before.switches if is_undisturbed and look.is_whole else None
        self.latest = look
        self._record(look)
        return look

    def _list(self) -> None:
        look = self._read(self._detail)
        if look is None or not look.is_whole:
            return
        inventory = look.process or ProcessSnapshot(self._reader.pid, "worker", {})
        if self._early is None:
            self._early, self.next_step = inventory, None
        else:
            self._late, self.next_step = inventory, self._naming

    def _name(self) -> None:
        # A review may replace `growing` while this job runs.
        growing = self.growing
        with suppress(procfs.Gone), procfs.noticing_exit(self._reader.pid):
            for name in growing:
                gauge = gauge_of(name)
                facts = self.suspects(name, growing).facts(gauge) if gauge in WATCHED else []
                facts = [fact for fact in facts if name == gauge or fact.item.label == name.removeprefix(ZONE)]
                self.facts[name] = without_those_in_flight(facts)
        self.next_step = self._finding_fate if _BLOCKS in growing else None

    def _find_fate(self) -> None:
        growing = self.growing
        if _BLOCKS in growing:
            with suppress(procfs.Gone), procfs.noticing_exit(self._reader.pid):
                self.facts[_BLOCKS] = self.suspects(_BLOCKS, growing).with_their_fate(_BLOCKS, self.facts[_BLOCKS])
        self.next_step = None

    def suspects(self, name: str, growing: Mapping[str, Trend]) -> Suspects:
        """`growing` may hold the gauges of other groups too. All are compared over the stretch of `name`'s trend."""
        early = self._early or ProcessSnapshot(self._reader.pid, "worker", {})
        gained = {Key("worker", gauge_of(other)): trend.growth_over(growing[name]) for other, trend in growing.items()}
        first = _as_sample(early, dict.fromkeys(gained, (0,)))
        last = _as_sample(self._late or early, {key: (amount,) for key, amount in gained.items()})
        return Suspects("worker", {key.gauge for key in gained}, first, last)


def without_those_in_flight(facts: Sequence[Leftover]) -> list[Leftover]:
    groups = [list(group) for _, group in groupby(facts, lambda fact: fact.item.kind)]
    return [fact for group in groups for fact in group if fact.number * _IN_FLIGHT >= group[0].number]


def _as_sample(process: ProcessSnapshot, values: dict[Key, tuple[int, ...]]) -> Sample:
    return Sample(0, Snapshot([process._replace(role="worker")]), values)
