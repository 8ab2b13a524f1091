"""The bounded history of a long watch, and its judge, on formulas."""

import math

import pytest

from proberlib.probe.gauges import Margin
from proberlib.watching import floors
from proberlib.watching.floors import History, Moment, judge

LONG = 40_000


def history_of(value, count, dip=None):
    history = History(dip)
    for n in range(count):
        history.add(Moment(n / 4, 100 * n, 0, value(n)))
    return history


def test_a_day_fits_in_a_bounded_history_that_keeps_the_floor():
    history = History()
    for n in range(86400):
        history.add(Moment(n, n, n % 5, n // 1000 + 1000 * (n % 7)))
        assert len(history.points) <= floors.MAX_POINTS
    assert len(history.points) == math.ceil(86400 / 512)
    assert all(point.value == point.seconds // 1000 and point.load == 0 for point in history.points)
    trend = judge(history.points, Margin(4, 2))
    assert (trend.state, round(trend.per_second, 4)) == ("growing", 0.001)


def test_a_full_history_keeps_the_lower_of_each_two_readings_old_and_new():
    count = floors.MAX_POINTS + 4
    assert history_of(lambda n: -n, count).points == [Moment(n / 4, 100 * n, 0, -n) for n in range(1, count, 2)]


@pytest.mark.parametrize(
    ("values", "kept"),
    [
        ([100, 90], [100, 90]),
        ([0, 0, 100, 89], [0, 0, 100]),
        ([100, 89, 89, 100, 89], [100, 100]),
        ([100, 89, 88, 87], [100, 89, 88, 87]),
    ],
)
def test_a_reading_that_dips_too_far_counts_only_once_two_more_confirm_it(values, kept):
    history = history_of(lambda n: values[n], len(values), dip=10)
    assert ([point.value for point in history.points], history.latest.value) == (kept, values[-1])


@pytest.mark.parametrize(("count", "strides"), [(256, []), (257, [1]), (4096, [1]), (4097, [16, 1])])
def test_the_end_is_offered_only_in_more_detail_than_the_whole_has(count, strides):
    assert [end[1].value - end[0].value for end in history_of(lambda n: n, count).finer_ends] == strides


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (lambda n: max(0, n - LONG + 4096), "growing"),
        (lambda n: max(0, n - LONG + 256), "rising"),
        (lambda n: 100 * (n > LONG - 1000), "flat"),
    ],
)
def test_a_leak_that_began_within_the_last_eighth_is_seen_but_a_single_step_is_none(value, expected):
    assert floors.judge_history(history_of(value, LONG), Margin(4)).state == expected


def test_a_leak_in_the_last_minute_of_a_shorter_watch_is_rising_too():
    assert floors.judge_history(history_of(lambda n: max(0, n - 4096 + 256), 4096), Margin(4)).state == "rising"


def test_a_leak_that_the_whole_history_shows_is_measured_over_all_of_it():
    trend = floors.judge_history(history_of(lambda n: n, LONG), Margin(4))
    assert (trend.state, trend.growth > LONG / 2) == ("growing", True)


@pytest.mark.parametrize(("earlier_floor", "expected"), [(3579, "growing"), (4059, "rising"), (4060, "flat")])
def test_a_late_rise_counts_only_once_it_has_passed_every_earlier_floor(earlier_floor, expected):
    def value(n):
        return earlier_floor if 12_000 <= n < 24_000 else max(0, n - LONG + 4096)

    # The last eighth of the two detailed ends has the floors 3584 and 4064.
    assert floors.judge_history(history_of(value, LONG), Margin(4)).state == expected
