"""The judge of floors, on formulas."""

import math
import random

import pytest

from proberlib.probe.gauges import Margin
from proberlib.watching import floors
from proberlib.watching.floors import History, Moment, judge

COUNT = 32


def series(value, *, load=lambda n: 0, ops=lambda n: 100 * n, count=COUNT):
    return [Moment(n / 4, ops(n), load(n), round(value(n))) for n in range(count)]


def state(value, margin=Margin(4, 2), **keywords):  # noqa: B008
    return judge(series(value, **keywords), margin).state


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (lambda n: 7, "flat"),
        (lambda n: 1000 - n, "flat"),
        (lambda n: 100 * (n % 3), "flat"),
        (lambda n: 500 * (n in (29, 30, 31)), "flat"),
        (lambda n: 500 * (n < 10 or n > 25), "flat"),
        (lambda n: n, "growing"),
        (lambda n: n * n, "growing"),
        (lambda n: 100 * (n // 7), "growing"),
        (lambda n: 10 * n + 50 * (n % 2), "growing"),
        (lambda n: 10 * n + 9000 * (n == 13), "growing"),
        (lambda n: 5000 * (n > 2) + n, "growing"),
        (lambda n: 100 * min(n, 16), "settled"),
        (lambda n: 100 * min(n, 17), "rising"),
        (lambda n: 100 * min(n, 28), "rising"),
        (lambda n: 100 * min(n, 29), "growing"),
        (lambda n: 10000 * (1 - math.exp(-n / 16)), "rising"),
        (lambda n: 100 * (n > 20), "rising"),
        (lambda n: 100 * max(n - 12, 0), "rising"),
    ],
)
def test_the_shapes(value, expected):
    assert state(value) == expected


def test_too_few_points_say_nothing():
    assert [state(lambda n: n, count=floors.MIN_POINTS + more) for more in (-1, 0)] == ["unknown", "growing"]
    assert state(lambda n: 0, count=1) == "unknown"


def test_the_slack_is_the_largest_rise_that_is_no_leak():
    assert [state(lambda n: n, Margin(slack)) for slack in (23, 24)] == ["growing", "flat"]


def test_what_comes_and_goes_widens_the_margin_by_twice_its_height():
    assert [state(lambda n, h=h: n + h * (n % 2), Margin()) for h in (12, 13)] == ["growing", "flat"]


def test_the_rate_is_that_of_the_floor():
    trend = judge(series(lambda n: 10 * n + 30 * (n % 2)), Margin())
    assert (trend.per_second, trend.growth / trend.ops) == (40, 0.1)


def test_rising_load_explains_only_its_share():
    def verdict(value):
        return state(value, Margin(0, 2), load=lambda n: 10 * n)

    assert [verdict(lambda n, k=k: k * n) for k in (20, 21)] == ["with load", "growing"]
    assert state(lambda n: 20 * (n > 20), Margin(0, 2), load=lambda n: 10 * (n > 20)) == "flat"
    assert state(lambda n: 21 * (n > 20), Margin(0, 2), load=lambda n: 10 * (n > 20)) == "rising"


def test_load_that_merely_wanders_explains_no_steady_growth():
    assert state(lambda n: 10 * n, Margin(0, 1000), load=lambda n: 5 + (n >= 28)) == "growing"


def test_a_leak_that_begins_late_in_a_long_watch():
    assert state(lambda n: max(n - 100, 0), count=200) == "growing"


def test_load_that_is_seldom_at_its_floor_explains_growth_too():
    assert state(lambda n: 10 * n, load=lambda n: 10 * n * (n % 4 > 0)) == "with load"


def test_what_could_hide_is_stated():
    assert judge(series(lambda n: 7), Margin(4, 2)).hidden == 4
    assert judge(series(lambda n: n // 8), Margin(4, 2)).hidden == 5
    assert judge(series(lambda n: 7, load=lambda n: 100 - n), Margin(4, 2)).hidden == 4 + 2 * 12
    assert judge(series(lambda n: n, load=lambda n: n), Margin(4, 2)).hidden == 4 + 24


def test_growth_that_stopped_is_measured_and_the_claim_covers_only_the_time_after_it():
    trend = judge(series(lambda n: 100 * min(n, 10)), Margin())
    assert (trend.settled_growth, trend.growth, trend.ops) == (1000, 0, 1200)


def test_a_leak_is_not_excused_because_the_traffic_ended():
    assert state(lambda n: min(n, 30), ops=lambda n: 100 * min(n, 30), count=200) == "growing"


def test_a_leak_that_slows_with_the_traffic_is_still_steady():
    def requests(n):
        return round(10000 * (1 - math.exp(-n / 16)))

    assert state(requests, ops=requests) == "growing"


def test_a_leak_by_the_clock_needs_no_traffic_but_must_go_on():
    assert state(lambda n: n, ops=lambda n: 0) == "growing"
    assert state(lambda n: n, ops=lambda n: n**3) == "growing"
    assert state(lambda n: 100 * min(n, 28), ops=lambda n: 0) == "rising"


@pytest.mark.parametrize("in_flight", [lambda r: r.randrange(65), lambda r: 64 * (r.random() < 0.8)])
def test_requests_in_flight_neither_convict_nor_hide_a_leak(in_flight):
    generator = random.Random(1)
    healthy = {state(lambda n: 9 + in_flight(generator)) for _ in range(1000)}
    leaking = [state(lambda n: 50 * n + in_flight(generator)) for _ in range(200)]
    assert "growing" not in healthy
    assert set(leaking) <= {"growing", "rising"}
    assert leaking.count("growing") >= 196


def test_a_day_fits_in_a_bounded_history_that_keeps_the_floor():
    history = History()
    for n in range(86400):
        history.add(Moment(n, n, n % 5, n // 1000 + 1000 * (n % 7)))
        assert len(history.points) <= floors.MAX_POINTS
    assert len(history.points) == math.ceil(86400 / 512)
    assert all(point.value == point.seconds // 1000 and point.load == 0 for point in history.points)
    trend = judge(history.points, Margin(4, 2))
    assert (trend.state, round(trend.per_second, 4)) == ("growing", 0.001)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([9, 5, 6, 7, 8], "growing"),
        ([5, 6, 7, 8], "flat"),
        ([5, 6, 7, 8, 9, 9], "growing"),
        ([5, 6, 7, 8, 9, 10, 9, 9], "flat"),
        ([5, 6, 7, 6, 7, 6, 7, 6, 7], "flat"),
        ([5], "flat"),
    ],
)
def test_a_master_is_judged_from_reload_to_reload(values, expected):
    points = [Moment(2 * n + late, n, 0, value + 50 * late) for n, value in enumerate(values) for late in (0, 1)]
    assert [floors.judge_master(points, slack).state for slack in (0, 3)] == [expected, "flat"]
