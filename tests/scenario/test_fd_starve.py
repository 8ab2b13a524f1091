"""The bundled fd-starve and rss-slope, each with the faults that must turn it red."""

import pytest

from tests import support
from tests.scenario.copies import Copy, run_together
from tests.scenario.drivers import both_sources

UNDER_PRESSURE = ("deaf", "crash", "alert", "cycle", "timer", "file", "connection")
SLOPES = {"none": [], "cycle size=1": [1, 3], "malloc size=8k": [2, 3]}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    copies = {kind: Copy("fd-starve", {"PROBER_LOCATION": f"leak {kind} on=pressure;"}) for kind in UNDER_PRESSURE}
    copies |= {leak: Copy("rss-slope", {"PROBER_LOCATION": f"leak {leak};"}) for leak in SLOPES}
    return run_together(tmp_path_factory.mktemp("planted"), copies)


@both_sources
def test_fd_starve_is_green(run, source):
    done = run("fd-starve", env=source)
    assert (done.returncode, done.stdout.count("\nok ")) == (0, 6), done
    assert "failed (24: Too many open files)" in (done.output / "logs" / "fd-starve.error.log").read_text()


def test_a_location_that_needs_descriptors_itself_is_green(run):
    done = run("fd-starve", "--location", "gzip on;")
    assert done.returncode == 0, done
    assert "got 500, as its handler had no descriptor either" in done.stdout


def test_the_limit_not_lowered(run, edited):
    done = run(edited("fd-starve", "nginx.conf", "worker_rlimit_nofile 32;", ""))
    assert (done.returncode, done.red) == (1, [1, 2, 3, 4, 5]), done
    assert "the descriptor limit is not lowered" in done.stdout


def test_worker_connections_too_low(run, edited):
    done = run(edited("fd-starve", "nginx.conf", "worker_connections 128;", "worker_connections 16;"))
    assert (done.returncode, done.red) == (1, [2, 3, 4, 5]), done
    assert "connection slots ran out first" in done.stdout
    assert "this is slot exhaustion" in done.stdout


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("cycle", "cycle_used:"),
        ("timer", "leaky_forgotten_timer"),
        ("file", "1 descriptor: /dev/null"),
        ("connection", "connections_used:"),
    ],
)
def test_a_module_that_leaks_only_under_pressure(planted, kind, reason):
    ending = planted[kind]
    assert (ending.status, ending.red) == ("failed", [6]), ending.log
    assert reason in ending.log


def test_a_worker_that_never_recovers(planted):
    ending = planted["deaf"]
    assert (ending.status, ending.red) == ("failed", [5]), ending.log
    assert "the worker did not recover" in ending.log


def test_a_worker_that_crashes_under_pressure(planted):
    ending = planted["crash"]
    assert (ending.status, ending.red) == ("failed", [4, 5, 6]), ending.log
    assert "worker replaced" in ending.log


def test_only_the_emfile_line_is_excused(planted):
    ending = planted["alert"]
    assert (ending.status, ending.red) == ("failed", []), ending.log
    assert "planted alert" in ending.log.partition("the error log has alert")[2]


@pytest.mark.parametrize(("leak", "red"), SLOPES.items())
def test_rss_slope(planted, leak, red):
    ending = planted[leak]
    assert (ending.status, ending.red) == ("failed" if red else "passed", red), ending.log


@pytest.mark.weekly
def test_rss_is_skipped_visibly_when_sanitized_and_the_pool_still_checked(run):
    leaks = ("--load", support.LEAKY, "--location", "leak cycle; leak malloc size=8k;")
    done = run("rss-slope", *leaks, env={"PROBER_SANITIZED": "1"})
    assert done.red == [1, 3]
    assert "ok 2 - private dirty memory grows by at most 4 kB a request # SKIP" in done.stdout
