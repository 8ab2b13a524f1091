"""The judge of floors, on formulas."""

import math
import random

import pytest

from proberlib.probe.gauges import Margin
from proberlib.watching import floors
from proberlib.watching.floors import Moment, Trend, judge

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


def test_one_reading_shows_no_growth():
    points = series(lambda n: 7, count=1)
    assert judge(points, Margin()).per_second == 0
    assert floors.judge_master(points, 0).state == "flat"


def test_the_slack_is_the_largest_rise_that_is_no_leak():
    assert [state(lambda n: n, Margin(slack)) for slack in (23, 24)] == ["growing", "rising"]


def test_a_steady_rise_within_the_slack_is_flat_only_if_no_longer_watch_would_convict_it():
    assert [state(lambda n: n, Margin(slack)) for slack in (383, 384)] == ["rising", "flat"]


def test_a_rise_that_never_pauses_has_a_slack_of_its_own():
    assert [state(lambda n: n, Margin(100, steady_slack=slack)) for slack in (23, 24)] == ["growing", "rising"]
    assert state(lambda n: 8 * (n // 8), Margin(100, steady_slack=0)) == "rising"


def test_what_comes_and_goes_widens_the_margin_by_twice_its_height():
    assert [state(lambda n, h=h: n + h * (n % 2), Margin()) for h in (12, 13)] == ["growing", "rising"]


def test_a_floor_that_rises_in_every_window_is_not_flat_however_high_the_bursts_above_it_are():
    assert state(lambda n: n + 5000 * (n % 4 == 1)) == "rising"


@pytest.mark.parametrize(
    ("value", "count", "expected"),
    [
        (lambda n: 10 * n + 9000 * (n < 60), 200, "growing"),
        (lambda n: 10 * n + 9000 * (40 < n < 99), 200, "growing"),
        (lambda n: 10 * n + 9000 * (n < 125), 200, "rising"),
        (lambda n: 10 * n + 9000 * (n < 12), 32, "rising"),
        (lambda n: 10 * n + 9000 * (8 <= n < 20), 32, "rising"),
        (lambda n: 100 * n if n < 100 else 10 * (n - 100), 200, "growing"),
        (lambda n: 9000 * (n < 60), 200, "flat"),
    ],
)
def test_a_leak_below_an_earlier_and_larger_high_is_not_flat(value, count, expected):
    assert state(value, count=count) == expected


def test_a_small_leak_below_an_earlier_high_is_not_flat_either():
    assert state(lambda n: n + 9000 * (n < 16), Margin(100)) == "rising"


def test_what_comes_and_goes_for_only_half_of_the_watch_does_not_widen_the_margin():
    assert judge(series(lambda n: 50 * (n % 2) * (8 <= n < 24)), Margin(4)).hidden == 4


@pytest.mark.parametrize(
    ("paces", "expected"),
    [
        ((100, 400, 400), "growing"),
        ((99, 400, 400), "rising"),
        ((400, 300, 200), "growing"),
        ((400, 300, 199), "rising"),
    ],
)
def test_a_steady_rise_keeps_a_third_of_its_average_pace_and_two_thirds_at_the_end(paces, expected):
    # The steps lie between the floors at readings 4, 12, 20 and 28. The last pace goes on to the end.
    values = [0] * 5
    for pace, readings in zip(paces, (8, 8, 11), strict=True):
        for _ in range(readings):
            values.append(values[-1] + pace)
    assert state(lambda n: values[n], ops=lambda n: 0) == expected


@pytest.mark.parametrize(("end", "expected"), [(104, "flat"), (105, "rising")])
def test_a_late_rise_counts_only_if_it_passes_an_earlier_floor_by_more_than_the_slack(end, expected):
    assert state(lambda n: 100 * (12 <= n < 16) + end * (n >= 28)) == expected


def test_a_cache_that_was_emptied_and_fills_again_is_no_leak():
    assert state(lambda n: n % 100, count=200) == "flat"


def test_what_comes_and_goes_does_not_hide_that_a_cache_has_become_full():
    assert state(lambda n: 10 * min(n, 180) + 50 * (n % 2 == 0), count=200) == "rising"


@pytest.mark.parametrize(("last_rise", "expected"), [(27, "growing"), (26, "rising")])
def test_a_rise_has_stalled_only_after_twice_its_longest_wait(last_rise, expected):
    # The gauge once takes two readings to rise, and the last reading is number 31.
    assert state(lambda n: 100 * (min(n, last_rise) - (n == 10)), ops=lambda n: 0) == expected


@pytest.mark.parametrize(("most_requests", "expected"), [(150, "growing"), (149, "rising")])
def test_a_rise_has_stalled_only_after_twice_the_most_requests_that_a_step_took(most_requests, expected):
    def requests(n):
        return 100 * n + (most_requests - 100) * (n > 10)

    # There are 300 requests after the last rise.
    assert state(lambda n: 100 * min(n, 28), ops=requests) == expected


def in_windows(values, margin, *, wobble=0, loads=(0,) * 8):
    """The trend of a gauge with these eight floors, above which `wobble` comes and goes."""
    return judge(series(lambda n: values[n // 4] + wobble * (n % 4 == 1), load=lambda n: loads[n // 4]), margin)


STAIRS = (0, 0, 10, 10, 20, 20, 30, 30)


def test_a_rise_that_pauses_must_be_more_than_twice_what_comes_and_goes():
    assert [in_windows(STAIRS, Margin(), wobble=wobble).state for wobble in (14, 15)] == ["growing", "flat"]


def test_a_rise_with_the_load_is_flat_within_the_slack():
    assert [in_windows(STAIRS, Margin(slack, 2), loads=STAIRS).state for slack in (29, 30)] == ["with load", "flat"]


def test_a_rise_too_small_to_show_whether_it_has_stalled_could_hide_more():
    values = (0, 0, 20, 31, 38, 45, 52, 60)
    trends = [in_windows(values, Margin(4), wobble=wobble) for wobble in (29, 30)]
    assert [(trend.state, trend.hidden) for trend in trends] == [("rising", 60), ("rising", 60 + 4 + 2 * 30)]


@pytest.mark.parametrize(
    ("end", "more", "expected"),
    [
        ((900, 0, 1, 36), {"loads": (0,) * 7 + (10,)}, "flat"),
        ((900, 0, 1, 37), {"loads": (0,) * 7 + (10,)}, "rising"),
        ((0, 2, 4, 6), {}, "rising"),
        ((900, 0, 2, 4), {}, "flat"),
        ((0, 4, 5, 6), {}, "flat"),
        ((0, 2, 4, 6), {"loads": (0, 0, 0, 0, 0, 2, 4, 6)}, "flat"),
        ((0, 4, 8, 12), {"wobble": 5}, "rising"),
        ((0, 4, 8, 12), {"wobble": 6}, "flat"),
        ((0, 100, 200, 150), {}, "flat"),
    ],
)
def test_below_an_earlier_high_a_climb_must_be_large_or_else_long_and_steady(end, more, expected):
    assert in_windows((900, 900, 900, 900, *end), Margin(16, 2), **more).state == expected


@pytest.mark.parametrize(
    ("values", "is_a_cache"),
    [
        ((900, 900, 100, 200, 300, 100, 200, 300), True),
        pytest.param((900, 900, 900, 200, 300, 100, 200, 300), False, id="it rose only once before"),
        pytest.param((900, 900, 100, 200, 300, 100, 200, 301), False, id="it is higher than before"),
        ((2000, 2000, 1100, 1200, 1300, 900, 1000, 1100), True),
        pytest.param((2000, 2000, 1100, 1200, 1300, 899, 999, 1099), False, id="most of what left was a burst"),
        ((100, 200, 300, 400, 500, 50, 100, 150), True),
        pytest.param((100, 200, 300, 400, 500, 50, 99, 148), False, id="it is less than half as fast"),
        ((100, 200, 300, 400, 500, 50, 250, 450), True),
        pytest.param((100, 200, 300, 400, 500, 50, 251, 452), False, id="it is more than twice as fast"),
    ],
)
def test_a_climb_passes_for_a_cache_only_if_it_repeats_an_earlier_one(values, is_a_cache):
    assert (in_windows(values, Margin(4)).state != "rising") == is_a_cache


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


@pytest.mark.parametrize(("beside_clients", "expected"), [(2, "with load"), (3, "growing")])
def test_clients_that_drift_to_a_worker_unevenly_are_no_leak(beside_clients, expected):
    def load(n):
        return (1, 6, 6, 9)[n // 8]

    assert state(lambda n: (1, 3, 6, 9)[n // 8] + beside_clients * (n >= 16), Margin(2, 2), load=load) == expected


def test_clients_explain_nothing_of_a_gauge_that_they_do_not_use():
    assert state(lambda n: n, Margin(4, 0), load=lambda n: n) == "growing"


def test_a_slow_leak_under_a_steady_load_is_no_drift():
    assert state(lambda n: n // 8, Margin(2, 2), load=lambda n: 5) == "growing"
    assert state(lambda n: n // 8, Margin(4, 2), load=lambda n: 5) == "rising"


@pytest.mark.parametrize(("rise", "expected"), [(20, "flat"), (21, "settled")])
def test_load_that_came_early_explains_its_share_of_an_early_rise(rise, expected):
    assert state(lambda n: rise * (n >= 12), Margin(0, 2), load=lambda n: 10 * (n >= 12)) == expected


def test_load_that_came_early_explains_no_late_rise():
    assert state(lambda n: 20 * (n > 20), Margin(0, 2), load=lambda n: 10 * (n >= 12)) == "rising"


def test_load_that_no_longer_lets_up_explains_a_higher_floor():
    def load(n):
        return 10 * (n > 20 or n % 4 > 0)

    assert state(lambda n: 20 * (n > 20), Margin(0, 2), load=load) == "flat"


@pytest.mark.parametrize("start", [100, 120])
def test_a_leak_that_begins_late_in_a_long_watch(start):
    assert state(lambda n: max(n - start, 0), count=200) == "growing"


def test_load_that_is_seldom_at_its_floor_explains_growth_too():
    assert state(lambda n: 10 * n, load=lambda n: 10 * n * (n % 4 > 0)) == "with load"


def test_what_could_hide_is_stated():
    assert judge(series(lambda n: 7), Margin(4, 2)).hidden == 4
    assert judge(series(lambda n: 5 * (n % 2)), Margin(4, 2)).hidden == 4 + 2 * 5
    assert judge(series(lambda n: n // 20), Margin(4, 2)).hidden == 5
    assert judge(series(lambda n: 90 * (n < 28)), Margin(4, 2)).hidden == 4 + 90
    assert judge(series(lambda n: 7, load=lambda n: 100 - n), Margin(4, 2)).hidden == 4 + 2 * 12
    assert judge(series(lambda n: n, load=lambda n: n), Margin(4, 2)).hidden == 4 + 24


def test_growth_that_stopped_is_measured_and_the_claim_covers_only_the_time_after_it():
    trend = judge(series(lambda n: 100 * min(n, 10)), Margin())
    assert (trend.settled_growth, trend.growth, trend.ops) == (1000, 0, 1200)


def test_a_leak_is_not_excused_because_the_traffic_ended():
    assert state(lambda n: min(n, 30), ops=lambda n: 100 * min(n, 30), count=200) == "growing"


@pytest.mark.parametrize("served_before", [0, 1_000_000])
@pytest.mark.parametrize(("burst", "expected"), [(1801, "growing"), (1800, "settled")])
def test_a_trickle_of_up_to_a_tenth_of_the_average_traffic_is_idle(served_before, burst, expected):
    def requests(n):
        return served_before + n + burst * min(n, 30) // 30

    # The trickle is one request a reading. With the larger burst, the 200 readings see 2000 requests in all.
    assert state(lambda n: min(n, 30), ops=requests, count=200) == expected


def test_a_leak_that_goes_on_without_traffic_is_measured_over_the_whole_watch():
    trend = judge(series(lambda n: n, ops=lambda n: 100 * min(n, 50), count=200), Margin())
    assert (trend.state, trend.growth) == ("growing", 150)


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


@pytest.mark.parametrize(("most", "expected"), [(2, [3, 1]), (9, [5, 3, 1, 8])])
def test_thinning_keeps_the_floors_and_leaves_a_short_series_whole(most, expected):
    points = series(lambda n: [5, 3, 1, 8][n], count=4)
    assert [point.value for point in floors.thinned(points, most)] == expected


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


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 100, 200, 300], "unknown"),
        ([0, 100, 200, 300, 400], "growing"),
        ([0, 100, 200, 300, 400, 500, 600, 700, 800], "growing"),
        ([0, 5, 10, 15, 20], "rising"),
        ([0, 300, 360, 380, 390], "rising"),
        ([0, 0, 0, 0, 31], "rising"),
        ([900, 900, 0, 100, 200], "rising"),
        ([0, 0, 0, 0, 30], "flat"),
        ([7, 20, 9, 25, 12], "flat"),
        ([0, 300, 300, 300, 300], "settled"),
    ],
)
def test_a_few_readings_are_judged_with_all_of_the_load_as_noise(values, expected):
    points = series(lambda n: values[n], load=lambda n: 10, count=len(values))
    assert floors.judge_few(points, Margin(10, 2)).state == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1000, 1005, 1010, 1020], ("unknown", 1000, 0, 0)),
        ([1000, 1005, 1010, 1020, 1031], ("growing", 1000, 0, 0)),
        ([1000, 1005, 1010, 1020, 1030], ("rising", 1000, 60, 0)),
        ([1900, 1900, 1100, 1000, 1031], ("rising", 1100, 31, 0)),
        ([1000, 900, 1010, 1005, 1020], ("flat", 1010, 45, 0)),
        ([1000, 1030, 1030, 1030, 1030], ("flat", 1030, 30, 0)),
        ([1000, 1031, 1031, 1031, 1031], ("settled", 1031, 30, 31)),
    ],
)
def test_a_few_readings_say_what_could_hide_beside_the_highest_load(values, expected):
    points = series(lambda n: values[n], load=lambda n: 10 * (n == 1), count=len(values))
    trend = floors.judge_few(points, Margin(10, 2))
    assert (trend.state, trend.first.value, trend.hidden, trend.settled_growth) == expected
    assert trend.last.value == values[-1]


def test_a_few_readings_do_not_convict_a_rise_that_has_stalled():
    assert floors.judge_few(series(lambda n: 100 * min(n, 20), count=25), Margin()).state == "rising"


def test_in_a_few_readings_a_creep_of_a_sixteenth_of_the_slack_is_flat():
    creep = series(lambda n: n, count=5)
    assert [floors.judge_few(creep, Margin(slack)).state for slack in (63, 64)] == ["rising", "flat"]


@pytest.mark.parametrize(("own_ops", "other_ops", "growth"), [(1000, 500, 50), (1000, 0, 200), (0, 500, 200)])
def test_two_trends_are_compared_over_the_same_requests_or_else_the_same_time(own_ops, other_ops, growth):
    own = Trend("growing", Moment(1, 7, 0, 5), Moment(11, 7 + own_ops, 0, 105))
    other = Trend("growing", Moment(1, 7, 0, 0), Moment(21, 7 + other_ops, 0, 1))
    assert own.growth_over(other) == growth


def test_a_short_trend_scales_up_to_a_long_one_of_the_same_pace():
    for ops in (lambda n: 100 * n), (lambda n: 0):
        short, long = (judge(series(lambda n: 10 * n, ops=ops, count=count), Margin()) for count in (32, 64))
        assert (short.growth, short.growth_over(long)) == (240, long.growth)
