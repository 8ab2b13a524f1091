"""Which readings give a gauge its trend, and when a worker hangs. These run on formulas."""

import pytest

from proberlib.probe.gauges import Margin
from proberlib.watching.courses import Course, Histories, is_outlived
from proberlib.watching.floors import Moment, Trend
from proberlib.watching.pulse import Pulse


def judged(gauges, *, looks=40, collections=lambda n: None):
    """Each gauge is a function of the look's number, which gives None where it was not read."""
    histories = Histories(dict.fromkeys(gauges, Margin(10, steady_slack=10)), is_master=False)
    for n in range(looks):
        histories.note_look(n)
        for name, value in gauges.items():
            if value(n) is not None:
                histories.add(name, Moment(n, 100 * n, 0, value(n)))
        if collections(n) is not None:
            histories.lua_collections.add(Moment(n, 100 * n, 0, collections(n)))
    return {name: one.trend.state for name, one in histories.judged().items()}


def every(step, value):
    return lambda n: value(n) if n % step == 0 else None


def flat(n):
    return 7


def leak(n):
    return 100 * n


def never(n):
    return None


def test_a_costly_gauge_needs_only_a_few_readings_but_the_watch_needs_its_looks():
    assert judged({"timers": every(8, leak), "fds": every(8, flat)}) == {"timers": "growing", "fds": "flat"}
    assert judged({"timers": every(10, leak)}) == {"timers": "unknown"}
    assert judged({"timers": leak}, looks=23) == {"timers": "unknown"}


def test_a_gauge_that_could_be_read_only_at_first_does_not_acquit():
    def early(value):
        return lambda n: value(n) if n < 30 else None

    assert judged({"timers": early(flat), "fds": early(leak)}, looks=100) == {"timers": "unknown", "fds": "growing"}


@pytest.mark.parametrize(
    ("heap", "resident", "expected"),
    [
        (never, leak, {"anon_kb": "growing"}),
        (never, flat, {}),
        (every(20, flat), flat, {"heap_chunks": "unknown"}),
        (flat, leak, {"heap_chunks": "flat"}),
    ],
)
def test_beside_a_heap_that_is_too_large_resident_memory_convicts_but_never_acquits(heap, resident, expected):
    assert judged({"heap_chunks": heap, "anon_kb": resident}) == expected


@pytest.mark.parametrize(
    ("marked", "collections", "expected"),
    [
        (never, every(5, leak), {"lua_bytes": "growing"}),
        (never, every(5, flat), {"lua_bytes": "flat"}),
        (never, every(20, flat), {}),
        (every(5, leak), every(5, flat), {"lua_bytes": "growing"}),
    ],
)
def test_luas_own_collections_stand_in_for_a_heap_that_is_too_large_to_mark(marked, collections, expected):
    assert judged({"lua_bytes": marked}, collections=collections) == expected


@pytest.mark.parametrize(
    ("sightings", "timer_resolution", "hangs"),
    [
        ([(1, "works", 0, 0), (1, "works", 5, 5)], 0, True),
        ([(1, "works", 0, 0), (1, "works", 4.9, 4.9)], 0, False),
        ([(1, "works", 0, 0), (2, "works", 60, 60)], 0, False),
        # It has just woken, and has not yet looked at the time.
        ([(1, "rests", 0, 0), (1, "works", 60, 60)], 0, False),
        # We were held up, before or after we read its clock.
        ([(1, "works", 0, 6), (1, "works", 6, 6)], 0, False),
        ([(1, "works", 0, 0), (1, "works", 0, 6)], 0, False),
        ([(1, "works", 0, 0), (1, "works", 9, 9), (1, "rests", 10, 10)], 0, True),
        ([(1, "works", 0, 0), (1, "works", 9, 9)], 10, False),
        ([(1, "works", 0, 0), (1, "works", 15, 15)], 10, True),
    ],
)
def test_a_hang_is_the_time_between_two_sightings_at_work(sightings, timer_resolution, hangs):
    pulse = Pulse()
    for clock, state, began, ended in sightings:
        pulse.add(clock, is_at_rest=state == "rests", began=began, ended=ended)
    assert pulse.has_hung(timer_resolution) == hangs


@pytest.mark.parametrize(
    ("low", "expected"), [([110], "growing"), ([119], "growing"), ([118, 119], "growing"), (range(100, 120), "settled")]
)
def test_a_low_count_of_lua_is_a_fall_only_if_the_next_ones_confirm_it(low, expected):
    assert judged({"lua_bytes": lambda n: 0 if n in low else leak(n)}, looks=120) == {"lua_bytes": expected}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (lambda n: max(0, n - 75_000), "growing"),
        (lambda n: max(0, n - 79_700), "rising"),
        (lambda n: 9000 * (20_000 < n < 45_000) + max(0, n - 79_700), "flat"),
        (flat, "flat"),
    ],
)
def test_a_leak_that_begins_in_the_last_eighth_of_a_long_watch(value, expected):
    assert judged({"timers": value}, looks=80_000) == {"timers": expected}


@pytest.mark.parametrize(
    ("state", "began", "ended", "requests", "expected"),
    [
        ("flat", 10, 40, 300, True),
        ("flat", 10, 39, 300, False),
        ("flat", 10, 40, 299, False),
        ("rising", 10, 40, 300, False),
        ("flat", 0, 40, 300, False),
    ],
)
def test_a_departed_workers_growth_stands_until_a_later_one_has_long_been_flat(state, began, ended, requests, expected):
    def course(state, *points):
        return Course(None, 0, Trend(state, *points), points, None, None)

    departed = course("growing", Moment(0, 0, 0, 0), Moment(10, 100, 0, 50))
    successor = course(state, Moment(began, 100, 0, 0), Moment(ended, 100 + requests, 0, 0))
    assert is_outlived(departed, successor) == expected
