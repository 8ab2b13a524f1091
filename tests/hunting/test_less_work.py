"""What one trial has shown spares the later ones some of their work."""

import pytest

from proberlib.hunting.measure.sampler import Sample
from proberlib.hunting.variety import caches
from proberlib.verdict.findings import Key
from tests.hunting.test_judge import decide

CHUNKS = Key("worker", "heap_chunks")


def test_the_effect_of_a_familiar_leak_is_familiar_too():
    leak = {"heap_chunks": lambda ops: ops, "heap_bytes": lambda ops: 4096 * ops}
    ruling, ops = decide(familiar=[CHUNKS], **leak)
    assert (ruling.is_provisional, ops) == (True, 200)
    ruling, ops = decide(familiar=[CHUNKS], heap_bytes=leak["heap_bytes"])
    assert (ruling.is_provisional, ops) == (False, 2010)


@pytest.mark.parametrize(("room", "requests"), [(0, 100), (250, 400), (10**9, 2000)])
def test_caches_are_filled_until_they_are_full_and_no_longer_than_settle(room, requests):
    sent = []
    caches.fill(lambda: sent.append(1), lambda: Sample(0, None, {CHUNKS: (min(room, len(sent)),)}), 2, 1000, 3600)
    assert len(sent) == requests


@pytest.mark.weekly
def test_a_cache_that_get_has_shown_is_filled_before_the_shapes_are_judged(hunt_leak):
    done = hunt_leak("leak malloc first=500;", "--op", "get,variety", "--no-trace")
    assert done.returncode == 0, done.stdout
    assert "variety / plain" not in done.stdout


@pytest.mark.weekly
def test_to_fill_a_cache_hides_no_shape_that_leaks(hunt_leak):
    location = "leak malloc first=150; leak malloc on=abort;"
    done = hunt_leak(location, "--op", "get,variety", "--no-trace", "--ops", "100", "--settle", "200")
    assert {(one["operation"], one["gauge"]) for one in done.report["findings"]} == {("variety", "heap_chunks")}
