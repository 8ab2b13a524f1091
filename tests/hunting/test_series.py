import random

from hypothesis import given, settings
from hypothesis import strategies as st

from proberlib.hunting.pace import Effort, Pace
from proberlib.hunting.series import Point, Series

SEEDED = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def verdict(values_after, workers=1):
    pace = Pace.for_requests(Effort(), workers)
    points = [Point(0, values_after(0))]
    for ops in pace.checkpoints():
        points.append(Point(ops, values_after(ops)))
        series = Series(points)
        if series.is_quiet(pace.quiet, pace.horizon):
            return "clean"
        if ops >= pace.horizon and series.persists():
            return "leak"
    return "inconclusive"


@SEEDED
@given(every=st.integers(1, 300), size=st.integers(1, 5000), cache=st.integers(0, 1000), phase=st.integers(0, 300))
def test_a_steady_leak_is_found_behind_any_cache(every, size, cache, phase):
    assert verdict(lambda ops: (size * ((ops + phase) // every) + min(ops, cache),)) == "leak"


@SEEDED
@given(cache=st.integers(0, 1000), shares=st.lists(st.integers(1, 100), min_size=1, max_size=4))
def test_caches_are_clean_however_unevenly_the_workers_fill_them(cache, shares):
    assert (
        verdict(lambda ops: tuple(min(ops * share // sum(shares), cache) for share in shares), len(shares)) == "clean"
    )


@SEEDED
@given(seed=st.integers(), workers=st.integers(1, 4))
def test_a_pool_that_fills_and_empties_is_clean(seed, workers):
    chance = random.Random(seed)
    assert verdict(lambda _: tuple(chance.randint(0, 1) for _ in range(workers)), workers) == "clean"


def test_a_drop_at_the_start_does_not_hide_a_leak():
    assert verdict(lambda ops: (ops // 100 + (30 if ops < 10 else 0),)) == "leak"
