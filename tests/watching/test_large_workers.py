"""A gauge that takes too long to read. The schedule is tested in test_budget.py, and ci/bench measures its cost."""

import itertools

import pytest

from proberlib.probe import gauges
from proberlib.probe.memory import require
from proberlib.probe.readers import timers
from proberlib.watching.groups import GaugeGroup
from tests import support
from tests.watching.cases import Case, InSteps, found, repeating, start, start_lua, states, watch_until


@pytest.fixture
def endless(monkeypatch):
    """Makes a section's reader read memory for ever, as it seems to in a worker that is large enough."""

    def read(process):
        while True:
            process.memory.word(process.memory.nginx["ngx_pid"])

    return lambda section: monkeypatch.setattr(gauges.reader_of(section), "read", read)


def has_given_up_on(gauge):
    def condition(report):
        is_costly = report.not_measured.get(gauge, "").startswith("too few readings")
        return is_costly and states(report).get("fds", "unknown") != "unknown"

    return condition


@pytest.mark.parametrize(("section", "gauge"), [("timers", "timers"), ("heap", "heap_chunks")])
def test_it_starves_no_other_gauge_and_is_not_called_clean(tmp_path, endless, section, gauge):
    with start(Case(support.OK), tmp_path) as server, repeating(server.get):
        endless(section)
        report = watch_until(server, has_given_up_on(gauge))
    assert has_given_up_on(gauge)(report), states(report)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "could not be read often enough within a tenth of a core; watch for longer" in " ".join(report.doubts)


@pytest.mark.parametrize(("whole_readings", "doubt"), [(0, "changed it during every reading"), (2, "were whole")])
def test_a_worker_does_not_vouch_for_another_whose_readings_are_torn(tmp_path, monkeypatch, whole_readings, doubt):
    read, readings = timers.read, itertools.count()

    def torn_in_one_worker(process):
        require(process.pid != unlucky or next(readings) < whole_readings, "a tree that holds still")
        return read(process)

    with start(Case(support.OK, workers=2), tmp_path) as server:
        unlucky = server.snapshot("pid").workers[0].pid
        monkeypatch.setattr(timers, "read", torn_in_one_worker)
        monkeypatch.setattr(GaugeGroup, "is_as_last_read", lambda *_: False)
        report = InSteps(server, ["heap_chunks"]).take(32, server.get, 5).report()
    assert (report.verdict, states(report)["timers"]) == ("inconclusive", "flat")
    assert doubt in report.doubts[0]


def test_resident_memory_shows_a_leak_in_such_a_heap(tmp_path, endless):
    with start(Case("leak malloc size=4096;" * 10), tmp_path) as server:
        endless("heap")
        report = InSteps(server, longest_job=1).take(32, server.get, 3).report()
    assert list(found(report)) == ["anon_kb"]


@pytest.mark.parametrize(
    ("code", "trend"),
    [
        ("T[#T + 1] = ngx.var.request_id:rep(3000) collectgarbage()", "growing"),
        # With no collection, the collector's count stands still and says nothing.
        ('T[#T + 1] = ngx.var.request_id:rep(3000) collectgarbage("stop")', None),
    ],
)
def test_luas_own_collections_show_a_leak_in_such_a_lua_heap(tmp_path, endless, code, trend):
    with start_lua(tmp_path, code) as server:
        endless("lua")
        report = InSteps(server, longest_job=1).take(32, server.get).report()
    assert states(report).get("lua_bytes") == trend
    assert report.verdict == ("leak" if trend else "inconclusive")
