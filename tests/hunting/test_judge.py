"""The real judge, with formulas in the place of a server."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberlib.hunting.measure.judge import Acquittal, Conviction, Judge
from proberlib.hunting.measure.sampler import Sample
from proberlib.hunting.measure.series import Point, Series
from proberlib.hunting.schedule import Schedule
from proberlib.probe.snapshot import Item, ProcessSnapshot, Snapshot
from proberlib.verdict.findings import Key

SEEDED = settings(derandomize=True, max_examples=200, deadline=None, database=None)
FDS = Key("worker", "fds")
BEFORE = dict(zip([5, 15, 50, 200, 500, 1000, 2000], [0, 5, 15, 50, 200, 500, 1000], strict=True))


class Formulas:
    """Each gauge is a function from the operations so far to one value, or to one for each worker."""

    def __init__(self, gauges, freed_by_timers=False, batch=0):
        self.gauges, self.freed_by_timers, self.batch, self.ops = gauges, freed_by_timers, batch, 0
        self.rested_against = []

    def sample_after(self, more_ops, previous=None, *, patient=False):
        self.ops += max(more_ops, self.batch)
        if patient:
            self.rested_against.append(previous.ops)
        values = {name: at(0 if patient and self.freed_by_timers else self.ops) for name, at in self.gauges.items()}
        tuples = {
            Key("worker", name): v if isinstance(v, tuple) else (v,) for name, v in values.items() if v is not None
        }
        return Sample(self.ops, Snapshot(()), tuples)


def decide(schedule=None, freed_by_timers=False, familiar=(), thorough=False, **gauges):
    subject = Formulas(gauges, freed_by_timers)
    judge = Judge(schedule or Schedule.for_requests(), subject.sample_after(0), familiar=familiar, thorough=thorough)
    return judge.decide(subject), subject.ops


def convicted(schedule=None, **gauges):
    ruling, _ = decide(schedule, **gauges)
    assert ruling is not None
    return {key.gauge for key in ruling.keys} if isinstance(ruling, Conviction) else set()


@SEEDED
@given(every=st.integers(1, 300), size=st.integers(1, 5000), cache=st.integers(0, 1000), phase=st.integers(0, 300))
def test_a_steady_leak_is_found_behind_any_cache(every, size, cache, phase):
    assert convicted(fds=lambda ops: size * ((ops + phase) // every) + min(ops, cache)) == {"fds"}


@SEEDED
@given(cache=st.integers(0, 1000), shares=st.lists(st.integers(1, 100), min_size=1, max_size=4))
def test_caches_are_clean_however_unevenly_the_workers_fill_them(cache, shares):
    schedule = Schedule.for_requests(workers=len(shares))
    assert not convicted(schedule, fds=lambda ops: tuple(min(ops * share // sum(shares), cache) for share in shares))


@SEEDED
@given(seed=st.integers(), workers=st.integers(1, 4))
def test_a_pool_that_fills_and_empties_is_clean(seed, workers):
    chance = random.Random(seed)
    schedule = Schedule.for_requests(workers=workers)
    assert not convicted(schedule, fds=lambda _: tuple(chance.randint(0, 1) for _ in range(workers)))


def test_a_drop_at_the_start_does_not_hide_a_leak():
    assert convicted(fds=lambda ops: ops // 100 + (30 if ops < 10 else 0)) == {"fds"}


def test_only_the_gauge_that_grows_is_convicted():
    assert convicted(fds=lambda ops: ops, timers=lambda _: 3, heap_chunks=lambda ops: min(ops, 1900)) == {"fds"}


def test_flat_gauges_are_acquitted_at_the_first_checkpoint_past_the_quiet_stretch():
    assert decide(fds=lambda _: 8) == (Acquittal(quiet_since=0), 1000)


def test_the_quiet_stretch_begins_where_growth_stopped():
    assert decide(fds=lambda ops: min(ops, 400)) == (Acquittal(quiet_since=500), 2000)


@pytest.mark.parametrize(("cache", "gauges"), [(1999, set()), (2000, set()), (2001, {"fds"})])
def test_a_cache_may_fill_until_the_horizon_and_no_longer(cache, gauges):
    assert convicted(fds=lambda ops: min(ops, cache)) == gauges


def test_the_evidence_spans_the_last_three_windows():
    ruling, ops = decide(fds=lambda ops: ops)
    assert (ruling.first.ops, ruling.last.ops, ops) == (200, 2000, 2010)


def test_a_cache_that_is_nearly_full_gets_more_time():
    assert not convicted(fds=lambda ops: min(ops, 1000) + min(max(ops - 1000, 0), 1500) // 10)


def test_a_leak_that_slows_to_a_quarter_is_convicted_at_the_horizon():
    assert decide(fds=lambda ops: min(ops, 1000) + max(ops - 1000, 0) // 4)[0].last.ops == 2000


@pytest.mark.parametrize(("per_op", "ops"), [(10, 200), (1, 1000)])
def test_runaway_growth_is_convicted_long_before_the_horizon(per_op, ops):
    ruling, done = decide(threads=lambda ops: per_op * ops)
    assert (ruling.keys, done) == ({Key("worker", "threads")}, ops)


def test_one_huge_step_is_no_runaway():
    assert not convicted(threads=lambda ops: 600 * (ops > 10))


def test_what_a_timer_frees_is_no_leak():
    ruling, ops = decide(freed_by_timers=True, fds=lambda ops: ops)
    assert (ruling, ops) == (Acquittal(quiet_since=0), 3000)


def test_bytes_that_wander_within_mallocs_padding_are_clean():
    assert not convicted(heap_bytes=lambda ops: min(ops, 1024))
    assert convicted(heap_bytes=lambda ops: 16 * ops) == {"heap_bytes"}


class Heap:
    """A worker whose blocks are a function from the operations so far to the count of each size."""

    def __init__(self, blocks):
        self.blocks, self.ops = blocks, 0

    def sample_after(self, more_ops, previous=None, *, patient=False):
        self.ops += more_ops
        blocks = self.blocks(self.ops)
        worker = ProcessSnapshot(2, "worker", {}, {Item("heap", str(size)): count for size, count in blocks.items()})
        total = sum(size * count for size, count in blocks.items())
        return Sample(self.ops, Snapshot([worker]), {Key("worker", "heap_bytes"): (total,), FDS: (7,)})


def ruling_on_heap(schedule, blocks):
    heap = Heap(blocks)
    return Judge(schedule, heap.sample_after(0)).decide(heap), heap.ops


def ever_more_padded(ops):
    return {32: 10**6 - 500 * ops, 48: 10**6 + 300 * ops, 64: 10**6 + 200 * ops}


def test_padding_that_drifts_from_reload_to_reload_is_no_growth():
    assert ruling_on_heap(Schedule.for_reloads(), ever_more_padded) == (Acquittal(quiet_since=0), 6)


@pytest.mark.parametrize(
    "leak",
    [
        pytest.param(lambda ops: {**ever_more_padded(ops), 10_000 + 4096 * ops: 1}, id="one block grows"),
        pytest.param(lambda ops: {**ever_more_padded(ops), 1024 + 16 * ops: 1000}, id="many blocks grow a little"),
        pytest.param(lambda ops: {**ever_more_padded(ops), 80: 200 * ops}, id="new blocks of a neighbouring size"),
    ],
)
def test_such_padding_hides_no_leak(leak):
    assert isinstance(ruling_on_heap(Schedule.for_reloads(), leak)[0], Conviction)


def test_without_reloads_many_blocks_that_grow_a_little_are_a_leak():
    ruling, _ = ruling_on_heap(Schedule.for_requests(), lambda ops: {32: 10**6 - ops, 48: ops})
    assert isinstance(ruling, Conviction)


def test_growth_that_neither_persists_nor_stops_gets_no_verdict():
    ever_slower = {
        0: 0,
        500: 10**6,
        1000: 2 * 10**6,
        2000: 2_100_000,
        4000: 2_110_000,
        8000: 2_111_000,
        16000: 2_111_100,
    }
    assert decide(fds=lambda ops: ever_slower.get(ops, 0)) == (None, 16000)


def test_across_reloads_the_workers_count_together():
    assert convicted(Schedule.for_reloads(), fds=lambda ops: (ops, 0) if ops % 2 else (0, ops)) == {"fds"}
    assert decide(Schedule.for_reloads(), fds=lambda _: (4, 4)) == (Acquittal(quiet_since=0), 6)


def test_a_familiar_leak_is_convicted_early_but_only_provisionally():
    ruling, ops = decide(familiar=[FDS], fds=lambda ops: ops)
    assert (ruling.keys, ruling.is_provisional, ops) == ({FDS}, True, 200)
    ruling, ops = decide(familiar=[FDS], fds=lambda ops: ops, timers=lambda ops: ops)
    assert (ruling.is_provisional, ops) == (False, 2010)


@pytest.mark.parametrize(
    ("thorough", "other", "at"),
    [
        (False, lambda ops: int(ops > 1500), 2000),
        (True, lambda _: 0, 2000),
        (True, lambda ops: int(ops > 1500), 4000),
        (True, lambda ops: 10**6 - 10**15 // max(ops, 1000) ** 3, 8000),
    ],
    ids=["hasty", "nothing-else", "a-late-step", "never-clear"],
)
def test_a_thorough_judge_goes_on_while_another_gauge_is_in_doubt(thorough, other, at):
    ruling, _ = decide(thorough=thorough, fds=lambda ops: ops, timers=other, threads=lambda _: 1)
    assert ruling.last.ops == at


def test_a_judge_is_not_thorough_unless_asked():
    subject = Formulas({"fds": lambda ops: ops, "timers": lambda ops: int(ops > 1500)})
    assert Judge(Schedule.for_requests(), subject.sample_after(0)).decide(subject).last.ops == 2000


def test_checkpoints_that_a_batch_of_operations_has_passed_are_skipped():
    subject = Formulas({"fds": lambda _: 0}, batch=50)
    judge = Judge(Schedule.for_requests(), Sample(0, Snapshot(()), {FDS: (0,)}))
    judge.decide(subject)
    assert [sample.ops for sample in judge.samples] == [0, 50, 200, 500, 1000]


def test_a_leak_beside_what_a_timer_frees_is_convicted_after_one_fresh_start():
    class Sweeping(Formulas):
        def sample_after(self, more_ops, previous=None, *, patient=False):
            sample = super().sample_after(more_ops)
            return sample._replace(values={FDS: (self.ops * (1 if patient else 2) - (0 if more_ops else 1),)})

    subject = Sweeping({})
    ruling = Judge(Schedule.for_requests(), subject.sample_after(0)).decide(subject)
    assert (ruling.keys, subject.ops) == ({FDS}, 4010)


def test_the_wait_for_timers_is_measured_against_the_sample_before_the_last():
    """The sampler waits only while something is above the sample that it is given."""
    subject = Formulas({"fds": lambda ops: ops})
    Judge(Schedule.for_requests(), subject.sample_after(0)).decide(subject)
    assert subject.rested_against == [1000]


def test_a_gauge_that_could_not_be_read_once_is_left_out():
    assert not convicted(fds=lambda _: 0, timers=lambda ops: None if ops == 50 else ops)


@pytest.mark.parametrize(
    ("padding", "per_thousand", "gauges"),
    [(0, 1000, set()), (16, 1000, {"heap_bytes"}), (10**6, 16000, {"heap_bytes"})],
)
def test_where_few_blocks_changed_less_growth_passes_for_padding(monkeypatch, padding, per_thousand, gauges):
    def padding_since(sample, earlier, _):
        # Only the last window counts.
        return padding if earlier.ops == BEFORE.get(sample.ops) else 0

    monkeypatch.setattr(Sample, "padding_since", padding_since)
    assert convicted(heap_bytes=lambda ops: per_thousand * ops // 1000) == gauges


@pytest.mark.parametrize(
    ("taken", "is_convicted"),
    [
        ({"heap_bytes": lambda _: 10**9, "mapped_kb": lambda _: 10**9}, False),
        ({"heap_bytes": lambda ops: 1024 * ops}, True),
        ({"heap_bytes": lambda ops: 1023 * ops}, False),
        ({"mapped_kb": lambda ops: ops}, True),
        ({"mapped_kb": lambda ops: min(ops, 1000)}, False),
    ],
)
def test_an_arena_is_convicted_only_once_it_takes_half_as_much_memory_as_it_fills(taken, is_convicted):
    ruling, _ = decide(arena_kb=lambda ops: 2 * ops, **taken)
    assert (Key("worker", "arena_kb") in getattr(ruling, "keys", ())) == is_convicted


def test_the_quiet_stretch_begins_where_the_last_gauge_stopped():
    assert decide(fds=lambda ops: min(ops, 400), timers=lambda _: 0)[0] == Acquittal(quiet_since=500)


def test_the_quiet_stretch_is_never_shorter_than_was_asked():
    """The second worker is still filling its cache, behind the first."""
    ruling, ops = decide(fds=lambda ops: (min(ops * 10, 500), ops // 10))
    assert (ruling, ops) == (Acquittal(quiet_since=1200), 2000)


def test_past_the_last_chance_a_suspect_need_not_grow_again():
    schedule = Schedule(1, (1, 2, 4), quiet=4, horizon=1, heap_bytes_noise=0)
    assert convicted(schedule, fds=lambda ops: min(ops, 4)) == {"fds"}


def test_across_reloads_the_last_worker_is_not_compared_with_the_first():
    assert convicted(Schedule.for_reloads(), fds=lambda ops: (ops // 2, ops - ops // 2) if ops > 6 else (ops, 0))


def test_before_any_window_a_judge_has_a_series_and_no_conviction():
    judge = Judge(Schedule.for_requests(), Formulas({"heap_bytes": lambda _: 5}).sample_after(0))
    assert (len(judge.series()), judge.conviction(2)) == (1, None)


def test_only_an_arena_must_wait_for_more_memory_to_be_taken():
    assert convicted(fds=lambda ops: ops, arena_kb=lambda ops: ops) == {"fds"}


def series(*totals, ops=(0, 100, 200, 400, 800, 1600, 3200)):
    points = zip(ops, totals, strict=False)
    return Series([Point(at, total if isinstance(total, tuple) else (total,)) for at, total in points])


def test_growth_is_from_the_first_point_to_the_last():
    assert series(3, 9, 5).growth == 2


@pytest.mark.parametrize(
    ("one", "persists"),
    [
        (series(0, 1, 2, 3), True),
        (series(9, 0, 4, 10, 20), True),
        (series(10, 0, 4, 10, 20), False),
        (series(0, 0, 20, 1, 5, 20, 40), False),
        (series(0, 1, 2, 10, 14), True),
        (series(0, 100, 200, 204, ops=(0, 1000, 2000, 2010)), True),
        (series((0, 0), (5, 1), (9, 2), (9, 8)), False),
    ],
    ids=["steady", "past-a-high", "up-to-a-high", "up-to-a-late-high", "slower", "short-window", "only-a-laggard"],
)
def test_growth_persists_only_above_every_earlier_high_and_in_the_leading_worker(one, persists):
    assert one.persists() == persists


@pytest.mark.parametrize(
    ("one", "quiet", "horizon", "is_quiet"),
    [
        (series(0, 0, 1, 1), 200, 400, True),
        (series(0, 0, 1, 1), 201, 400, False),
        (series((0, 0), (5, 1), (9, 2), (9, 8)), 200, 400, True),
        (series((0, 0), (5, 1), (9, 2), (9, 8)), 200, 401, False),
        (series((0, 0), (5, 1), (9, 2), (9, 8)), 201, 400, False),
        (series(0, 0, 1, 1, ops=(0, 100, 390, 400)), 200, 400, False),
    ],
)
def test_quiet_takes_a_whole_stretch_or_a_leader_that_has_stopped(one, quiet, horizon, is_quiet):
    assert one.is_quiet(quiet, horizon) == is_quiet


def test_the_quiet_share_counts_from_the_last_gauge_that_rose():
    subject = Formulas({"fds": lambda ops: min(ops, 210), "timers": lambda _: 0})
    judge = Judge(Schedule.for_requests(), subject.sample_after(10))
    judge.decide(subject)
    assert judge.quiet_share == (1000 - 200) / 800


def test_across_reloads_the_points_count_from_the_origin_and_only_the_bytes_lose_their_padding():
    heap = Heap(ever_more_padded)
    judge = Judge(Schedule.for_reloads(), heap.sample_after(1))
    judge.decide(heap)
    assert judge.series()[FDS].points == [Point(ops, (7,)) for ops in (0, 1, 3, 6)]


def test_the_effect_of_a_familiar_leak_is_familiar_too():
    gauges = {"heap_chunks": lambda ops: ops, "heap_bytes": lambda ops: 1000 * ops}
    ruling, ops = decide(familiar=[Key("worker", "heap_chunks")], **gauges)
    assert (ruling.is_provisional, ops) == (True, 200)
