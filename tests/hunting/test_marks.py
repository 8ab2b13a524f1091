"""After a finding the next trial gets a fresh server, unless the finding can do that trial no harm."""

from dataclasses import replace

import pytest

from proberlib.hunting import marks
from proberlib.hunting.measure.suspects import fate_in
from proberlib.probe.evidence import LOST, Leftover
from proberlib.probe.snapshot import Item
from proberlib.trace.stack import Leak
from proberlib.verdict.causes import Sighting
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Finding, Key, Label
from proberlib.verdict.observations import CallSites, Observation
from tests import support
from tests.hunting.test_real_leaks import LUA, LUA_ENV, LUA_PATH
from tests.verdict.made_up import IN_MODULE, own

BLOCKS = Finding("post", "worker", "heap_chunks", 1, [], 100)
DESCRIPTORS = replace(BLOCKS, gauge="fds")


def sighting(*findings, stack=IN_MODULE):
    return Sighting(Leak("heap block", stack, 8, 128), 8, "worker", findings)


def familiar(operation="get", fate=LOST, **changes):
    facts = [Leftover(Item("heap", "320"), 100)]
    if fate:
        facts.append(Leftover(Item("heap fate", "the new blocks", fate), 100))
    finding = replace(BLOCKS, operation=operation, fate=fate_in(facts))
    return [sighting(finding)._replace(**changes)]


AGAIN = Observation(
    Label("post"),
    findings=[BLOCKS],
    sightings=[sighting(BLOCKS)],
    series={Key("worker", "heap_bytes"): [(0, 1000), (100, 4200), (200, 7400)]},
)


@pytest.mark.parametrize(
    ("changes", "is_marked"),
    [
        ({}, False),
        ({"doubts": [Doubt(DoubtKind.UNEXERCISED, "only errors came")]}, False),
        ({"doubts": [Doubt(DoubtKind.CUT_SHORT, "it broke off")]}, True),
        ({"sites": CallSites(ids=frozenset("a"))}, False),
        ({"sites": CallSites(tried_ids=frozenset("a"))}, True),
    ],
)
def test_without_a_finding_it_is_marked_by_a_trial_that_broke_off_or_made_a_call_fail(changes, is_marked):
    assert marks.has_marked_the_server(Observation(Label("post"), **changes)) is is_marked


def test_more_blocks_lost_at_the_line_where_get_loses_them_are_only_counted():
    assert marks.has_marked_the_server(AGAIN)
    assert marks.bytes_lost_as_usual(AGAIN, familiar()) == 6400
    (own_sighting,) = familiar()
    first = replace(AGAIN, findings=own_sighting.findings, sightings=[own_sighting])
    assert marks.bytes_lost_as_usual(first, []) == 6400


@pytest.mark.parametrize(
    "changes",
    [
        {"series": {}},
        {"sightings": []},
        {"findings": [], "sightings": []},
        {"sightings": [sighting(BLOCKS), sighting(BLOCKS, stack=(own("other", 5),))]},
        {"findings": [BLOCKS, DESCRIPTORS], "sightings": [sighting(BLOCKS, DESCRIPTORS)]},
        {"findings": [BLOCKS, replace(BLOCKS, gauge="heap_bytes")]},
        {"doubts": [Doubt(DoubtKind.CUT_SHORT, "it broke off")]},
        {"sites": CallSites(tried_ids=frozenset("a"))},
    ],
)
def test_a_trial_that_may_have_left_anything_else_marks_the_server(changes):
    assert marks.bytes_lost_as_usual(replace(AGAIN, **changes), familiar()) is None


@pytest.mark.parametrize(
    "known",
    [
        [],
        familiar("abort"),
        familiar(fate=None),
        familiar(fate="held by cache in foo.so"),
        familiar(fate=f"held by cache in foo.so, or {LOST}"),
        familiar(is_one_of_several=True),
    ],
)
def test_so_do_blocks_that_get_is_not_known_to_lose(known):
    assert marks.bytes_lost_as_usual(AGAIN, known) is None


@pytest.mark.parametrize(
    ("location", "boots"),
    [
        ("leak malloc size=16;", 1),
        support.weekly("leak malloc size=16; leak timer first=1;", 4),
        support.weekly("leak malloc size=16; leak thread first=1;", 4),
        support.weekly("leak malloc size=24k;", 3),
    ],
)
def test_a_server_is_kept_while_it_only_loses_a_little_as_usual(hunt_leak, location, boots):
    operations = ["get", "post", "keepalive", "abort"]
    done = hunt_leak(location, "--op", ",".join(operations), "--ignore", "missing_locks,blocking_calls", "-v")
    assert [finding["operation"] for finding in done.report["findings"]] == operations, done.stdout
    assert done.stderr.count("booting nginx") == boots, done.stderr


def test_a_server_with_lua_is_not_kept_since_tracing_has_turned_off_its_compiler(hunt_leak):
    location = "leak malloc size=16; log_by_lua_block { if not jit.status() then error('interpreted') end }"
    flags = "--op", "get,post", "--ignore", "missing_locks,blocking_calls", "-v"
    done = hunt_leak(location, *LUA, "--http", LUA_PATH, *flags, env=LUA_ENV)
    assert [finding["operation"] for finding in done.report["findings"]] == ["get", "post"], done.stdout
    assert (done.stderr.count("booting nginx"), "interpreted" in done.stdout) == (2, False), done
