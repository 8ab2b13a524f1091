"""The directives that judge the server, through a module's probe and on stock nginx."""

import os
import re
import signal

import pytest

from proberlib.probe.procfs import is_alive
from proberlib.waiting import wait_until
from tests import support

probe_module_weekly = pytest.mark.parametrize("probe", [support.weekly("module"), "stub"])
LOCATIONS = """
    location /file { leak file; }
    location /drip { leak cycle size=8; }
    location /malloc { leak malloc size=72; }
    location /deferred { leak deferred hold=50; }
    location /slab { leak slab; }
    location /crash { leak crash; }
    location /alert { leak alert; }
"""
ZONE = "leaky_zone shared 256k;"


@pytest.fixture
def start(boot):
    return lambda probe="module", **options: boot(LOCATIONS, http=ZONE, probe=probe, **options)


@probe_module_weekly
def test_probe_judges_each_type(start, probe):
    rig = start(probe)
    good = "GET /; probe flavor == nginx; probe zone.present == true; probe cycle_used > 0; probe threads == 1"
    result = rig.run(good, "GET /; probe page_size < 1; probe zone.name ~ x; probe no.such != 1")
    assert result.passed == [True, False]
    assert result.diagnostics.splitlines() == [
        f"page_size: have {os.sysconf('SC_PAGE_SIZE')}, want < 1",
        'zone.name: have "shared", want ~ "x"',
        "no.such: unavailable: there is no such gauge",
    ]


@probe_module_weekly
def test_delta_reports_its_first_failure_and_names_the_leak_apart_from_the_tap(start, probe):
    lines = "probe_baseline fds == 0; delta timers == 0; delta fds == 0; delta fds_by_kind.file == 0"
    result = start(probe).run(f"GET /; {lines}", f"GET /file; {lines}")
    assert result.passed == [True, False]
    assert re.fullmatch(r"delta fds: \d+ -> \d+ is \+1, want == 0 \(after 8 tries\)", result.diagnostics)
    assert result.evidence == "#   1 descriptor: /dev/null\n"


@probe_module_weekly
def test_a_drip_that_every_delta_misses_fails_the_baseline(start, probe):
    rig, lines = start(probe), "delta pool.cycle_used <= 16; probe_baseline pool.cycle_used <= 40"
    assert rig.run(*[f"GET /; {lines}"] * 7).passed == [True] * 7
    result = rig.run(*[f"GET /drip; {lines}"] * 7)
    assert result.passed[:2] == [True, True]
    assert result.passed[5:] == [False, False]
    assert all(line.startswith("probe_baseline pool.cycle_used: ") for line in result.diagnostics.splitlines())


@probe_module_weekly
def test_a_gauge_from_outside_and_a_release_that_comes_late(start, probe):
    rig = start(probe)
    cases = [f"GET /{path}; delta heap_chunks == 0" for path in ("deferred", "malloc")]
    rig.run("GET /deferred; delta timers == 0")
    assert rig.run(*cases).passed == [True, False]


def test_growth_that_was_not_measured_fails(start):
    lines = ["delta heap_chunks == 0", "delta flavor == 0", "probe_baseline nothing == 0", "delta fds == none"]
    result = start().run(*(f"GET /; {line}" for line in lines), outside=None)
    assert result.passed == [False] * 4
    assert "needs `proberlib run`" in result.diagnostics


@probe_module_weekly
def test_open_conns_are_held_for_the_probe_and_gone_for_the_delta(start, probe):
    case = "GET /; open_conns {}; probe fds_by_kind.socket >= 30; delta connections.free == 0"
    assert start(probe).run(case.format(30), case.format(3)).passed == [True, False]


@probe_module_weekly
def test_a_crash_fails_its_case_and_every_later_baseline(start, probe):
    result = start(probe).run("GET /crash", "GET /; delta fds == 0", "GET /; probe_baseline fds <= 0")
    assert result.passed == [False, True, False]
    assert re.match(r"pid changed .*\nprobe_baseline fds: worker replaced", result.diagnostics)


@probe_module_weekly
def test_pid_may_change_allows_a_crash(start, probe):
    result = start(probe).run("GET /crash; pid_may_change; delta fds == 0", "GET /; probe_baseline fds == 0")
    assert result.diagnostics == ""


def test_the_crash_of_a_worker_that_did_not_answer_cannot_hide_a_leak(start):
    rig = start("stub", workers=2)
    run_case = rig.after_origin("GET /; probe_baseline fds <= 0")
    victim = rig.server.snapshot("pid").workers[0].pid
    os.kill(victim, signal.SIGKILL)
    assert wait_until(lambda: not is_alive(victim), 5)
    assert "worker replaced" in "".join(run_case().diagnostics)


def test_from_outside_a_leak_in_any_worker_counts(start):
    rig = start("stub", workers=3, listen="reuseport")
    cases = [f"GET /{path}; pid_may_change; delta fds == 0" for path in ("", "file", "file", "file")]
    assert rig.run(*cases).passed == [True, False, False, False]


def test_one_live_worker_is_never_subtracted_from_another(start):
    rig = start(workers=3, listen="reuseport")
    rig.run("GET /file; pid_may_change; fanout 20")
    case = "GET /; pid_may_change; delta pid == 0; delta fds == 0; probe_baseline pid == 0"
    assert rig.run(*[case] * 12).diagnostics == ""


def test_a_fault_is_armed_before_the_request(start):
    cases = ["GET /; fault fault_slab=1; expect status=500", "GET /; expect status=500", "GET /; fault a b"]
    assert start().run(*cases).passed == [True, False, False]


def test_a_fault_that_cannot_be_armed_ends_the_case(boot):
    rig = boot("location /missing { return 404; }", probe="stub")
    assert "this server has none" in rig.run("GET /; fault fault_slab=1; expect status=5").diagnostics
    assert "the probe answered 404" in rig.run("GET /; fault a", probe_uri="/missing").diagnostics


def test_log_assertions_see_only_their_own_case(start):
    quiet, loud = r"no_error_log \[(crit|alert)\]", "grep_error_log planted alert"
    result = start().run(f"GET /alert; {loud}", f"GET /; {quiet}", f"GET /; {loud}", f"GET /alert; {quiet}")
    assert result.passed == [True, True, False, False]
    assert 'logged "[alert] leaky: planted alert' in result.diagnostics


@pytest.mark.parametrize(("log", "cause"), [(None, "PROBER_ERROR_LOG"), ("/no/such/log", "cannot be read")])
def test_a_log_that_cannot_be_read_is_not_a_quiet_log(start, log, cause):
    assert cause in start().run("GET /; no_error_log a", error_log=log).diagnostics


@probe_module_weekly
def test_fanout_needs_distinct_workers(start, probe):
    case = "GET /; pid_may_change; fanout 40; expect status={}"
    several = start(probe, workers=2, listen="reuseport")
    assert several.run(case.format(200)).diagnostics == ""
    assert "fanout leg 40/40: " in several.run(case.format(5)).diagnostics
    coverage = "fanout coverage: 40 of 40 responses came from 1 distinct worker, need >= 2"
    assert start(probe).run(case.format(200)).diagnostics.startswith(coverage)


@pytest.fixture
def busy(boot):
    """Each probe request also takes a slab slot, so the zone never comes to rest."""
    locations = f"{LOCATIONS} location /busy {{ mirror /slab; leaky_probe; }}"
    return boot(locations, http=ZONE, workers=2, listen="reuseport")


@pytest.mark.parametrize(
    ("line", "failure"),
    [
        ("zone_invariant coherent zone.slab_used", "zone_invariant coherent zone.slab_used: reading 2 of 40"),
        ("zone_invariant monotonic zone.slab_pages_free", "zone_invariant monotonic zone.slab_pages_free: "),
        ("zone_invariant at_rest zone.slab_used == 0", "zone_invariant at_rest zone.slab_used: have "),
        ("quiesce zone.slab_used 50; probe pid > 0", "quiesce zone.slab_used: still changing after 50 ms"),
    ],
)
def test_shared_state_at_rest_and_in_motion(busy, line, failure):
    case = f"GET /; pid_may_change; fanout 40; {line}"
    assert busy.run(case).diagnostics == ""
    assert busy.run(case, case, probe_uri="/busy").diagnostics.startswith(failure)


def test_shared_state_that_cannot_be_read_fails(busy):
    lines = ["zone_invariant coherent zone.none", "quiesce zone.name; probe pid < 0"]
    result = busy.run(*(f"GET /; pid_may_change; fanout 40; {line}" for line in lines))
    assert [line.split(":")[0] for line in result.diagnostics.splitlines()] == [
        "zone_invariant coherent zone.none",
        "quiesce zone.name",
    ]


@pytest.mark.parametrize(
    ("document", "lines", "failure"),
    [
        ('{"pid":1,"a":1,"a":2}', "probe a == 2", "stands twice"),
        ('{"pid":1,"fds":-1}', "delta fds == 0", "unavailable"),
        ('{"pid":1,"a":-1}', "fanout 2; zone_invariant coherent a", "outside 0 to"),
        ('{"pid":1,"a":2147483647}', "fanout 2; zone_invariant coherent a", "outside 0 to"),
        ('{"pid":1,"ppid":$connection}', "pid_may_change", "the master was replaced"),
        ('{"pid":1,"a":1}', "pid_may_change", "ppid: "),
        ("<html>", "expect status=200", "not JSON"),
    ],
)
def test_a_doubtful_document_fails(boot, document, lines, failure):
    rig = boot(f"location /own {{ return 200 '{document}'; }}")
    assert failure in rig.run(f"GET /; {lines}", probe_uri="/own", outside=None).diagnostics
