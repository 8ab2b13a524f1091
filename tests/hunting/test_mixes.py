"""The real planner and splitter, with a formula in the place of a server."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberlib.hunting.operations.mix import FIRST_ROUNDS
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan import mixes
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import PathWorkload, Seen
from proberlib.verdict.doubts import DoubtKind
from proberlib.verdict.findings import Key
from proberlib.verdict.observations import NotRun, Quiet, Settled
from tests.verdict.made_up import clean, doubted, leaking

SETTLED = Quiet(settled=[Settled(Key("worker", "heap_chunks"), 5, 50)])


def locations(count, seen=Seen.SERVED):
    return [replace(PathWorkload.of_path(f"/{n}"), seen=seen, is_guessed=True) for n in range(count)]


class Hunt:
    """`observe(numbers, label, options)` stands for a trial on the locations with those numbers."""

    def __init__(self, observe, count=100, **options):
        self.observe, self.trials, self.parts = observe, [], tuple(locations(count))
        options = HuntOptions(**options)
        self.splitter = mixes.Splitter(options, lambda step: self.attempt(step, options), self.attempt)

    def attempt(self, step, options):
        numbers = {int(workload.path[1:]) for workload in step.workloads}
        self.trials.append((numbers, options))
        return self.observe(numbers, step.label(), options)

    def take(self, operation="get"):
        return list(self.splitter.take(Step(operation, self.parts)))


def leaks_in(*guilty):
    return lambda numbers, label, _: leaking(label=label) if numbers.intersection(guilty) else clean(label)


def convicted(taken):
    return [one.label.path for one in taken if one.findings]


def test_healthy_locations_share_one_short_trial():
    hunt = Hunt(leaks_in())
    assert [one.label.path for one in hunt.take()] == ["100 locations"]
    assert [(options.ops, options.settle, options.no_trace) for _, options in hunt.trials] == [(24, 20, True)]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(count=st.integers(4, 100), data=st.data())
def test_a_few_guilty_locations_are_each_named_and_every_other_is_still_judged(count, data):
    guilty = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=4))
    hunt = Hunt(leaks_in(*guilty), count)
    taken = hunt.take()
    assert convicted(taken) == [f"/{number}" for number in sorted(guilty)]
    assert sum(1 if one.label.path[0] == "/" else int(one.label.path.split()[0]) for one in taken) == count
    assert len(hunt.trials) <= 1 + 16 * len(guilty)


def test_a_guilty_location_is_taken_alone_under_the_next_operation():
    hunt = Hunt(leaks_in(37))
    hunt.take()
    assert [one.label.path for one in hunt.take("post")] == ["/37", "99 locations"]


def test_a_bug_that_every_location_has_is_not_given_a_trial_for_each():
    hunt = Hunt(leaks_in(*range(100)))
    assert convicted(hunt.take()) == [*(f"/{n}" for n in range(6)), *(f"{n} locations" for n in (6, 13, 25, 50))]
    assert [len(numbers) for numbers, options in hunt.trials if not options.no_trace][-1] == 50
    assert len([one for one in hunt.take("post") if one.label.path[0] == "/"]) == 5


def test_a_leak_that_takes_two_locations_is_traced_in_the_mix():
    hunt = Hunt(lambda numbers, label, _: leaking(label=label) if {0, 99} <= numbers else clean(label))
    assert convicted(hunt.take()) == ["100 locations"]
    assert not hunt.trials[-1][1].no_trace


def test_a_cache_that_fills_in_a_longer_trial_is_no_leak():
    def observe(numbers, label, _):
        if 3 not in numbers:
            return clean(label)
        return leaking(label=label) if len(numbers) > 1 else clean(label, quiet=SETTLED)

    assert convicted(Hunt(observe).take()) == []


def test_growth_that_seems_to_settle_gets_a_closer_look():
    hunt = Hunt(lambda numbers, label, _: clean(label, quiet=SETTLED))
    assert len(hunt.take()) == 1
    assert [options.ops for _, options in hunt.trials] == [24, 200]


@pytest.mark.parametrize(("kind", "named"), [(DoubtKind.SCRIPT_ERROR, "/8"), (DoubtKind.UNREAD, "100 locations")])
def test_a_doubt_is_traced_to_its_location_if_one_can_be_to_blame(kind, named):
    hunt = Hunt(lambda numbers, label, _: doubted(kind, label) if 8 in numbers else clean(label))
    assert [one.label.path for one in hunt.take() if one.doubts] == [named]


def test_a_mix_that_was_too_slow_as_a_whole_is_judged_in_halves():
    hunt = Hunt(lambda numbers, label, _: doubted(DoubtKind.LIMIT, label) if {0, 99} <= numbers else clean(label))
    assert [(one.label.path, one.doubts) for one in hunt.take()] == [("50 locations", ())] * 2


def test_an_operation_that_does_not_apply_is_not_split():
    assert Hunt(lambda *_: NotRun("http2")).take() == [NotRun("http2")]


def test_the_plan_mixes_default_operations_in_even_groups():
    def plan(named, workloads, width=100):
        return [(step.operation, len(step.workloads)) for step in mixes.plan(named, workloads, width)]

    assert plan(["get", "reload"], locations(11), 5) == [*[("get", 1)] * 3, ("get", 4), ("get", 4), ("reload", 1)]
    assert plan(["get"], locations(5, Seen.REFUSED)) == [("get", 5)]
    assert plan(["get"], locations(5, Seen.ALONE)) == [("get", 1)] * 5
    assert plan(["hold"], locations(5)) == [("hold", 1)] * 5
    assert plan([], locations(1, Seen.HELD)) == [("hold", 1), ("reload", 1)]
    assert plan(["get", "hold"], locations(1, Seen.HELD)) == [("hold", 1)]


def test_a_location_that_is_planned_alone_keeps_its_full_trial_and_makes_no_other_step_split():
    hunt = Hunt(leaks_in(37))
    list(hunt.splitter.take(Step("get", hunt.parts[37:38])))
    assert hunt.take("post")[0].label.path != "/37"


def test_a_mix_is_never_convicted_before_its_first_rounds_are_over():
    hunt = Hunt(leaks_in(), settle=1000)
    hunt.take()
    assert hunt.trials[0][1].settle == FIRST_ROUNDS[-1]


def test_a_half_to_which_the_operation_does_not_apply_is_passed_on():
    hunt = Hunt(lambda numbers, label, _: leaking(label=label) if 0 in numbers else NotRun("get"), 4)
    taken = hunt.take()
    assert (taken[0].label.path, taken[1:]) == ("/0", [NotRun("get")] * 3)


def test_another_kind_of_trouble_is_named_however_many_locations_had_the_first():
    def observe(numbers, label, _):
        if min(numbers) < 50:
            return doubted(DoubtKind.SCRIPT_ERROR, label)
        return doubted(DoubtKind.LIMIT, label) if 77 in numbers else clean(label)

    assert "/77" in [one.label.path for one in Hunt(observe).take() if one.doubts]


def test_another_gauge_is_named_however_many_locations_leaked_the_first():
    def observe(numbers, label, _):
        seen = leaking(label=label)
        if min(numbers) < 50:
            return seen
        return replace(seen, findings=[replace(seen.findings[0], gauge="threads")]) if 77 in numbers else clean(label)

    assert "/77" in convicted(Hunt(observe).take())


@pytest.mark.parametrize(
    ("operation", "count", "width", "steps"),
    [("get", 1000, 50, 20), ("get", 1001, 100, 10), ("keepalive", 1001, 100, 11)],
)
def test_past_a_thousand_locations_the_mixes_get_wider_unless_they_hold_connections(operation, count, width, steps):
    assert len(mixes.plan([operation], locations(count), width)) == steps


@pytest.mark.parametrize(("count", "expected"), [(50, (48, 40, 60)), (100, (24, 20, 60)), (300, (24, 20, 180))])
def test_in_a_very_wide_mix_each_location_keeps_its_rounds_and_its_time(count, expected):
    hunt = Hunt(leaks_in(), count)
    hunt.take()
    assert [(options.ops, options.settle, options.max_seconds) for _, options in hunt.trials] == [expected]
