"""The bundled fd-starve and rss-slope, each with the faults that must turn it red."""

import pytest

from tests import support
from tests.scenario.drivers import both_sources

LOAD = ("--load", support.LEAKY)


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
        support.weekly("timer", "leaky_forgotten_timer"),
        support.weekly("file", "1 descriptor: /dev/null"),
        support.weekly("connection", "connections_used:"),
    ],
)
def test_a_module_that_leaks_only_under_pressure(run, kind, reason):
    done = run("fd-starve", *LOAD, "--location", f"leak {kind} on=pressure;")
    assert (done.returncode, done.red) == (1, [6]), done
    assert reason in done.stdout


def test_a_worker_that_never_recovers(run):
    done = run("fd-starve", *LOAD, "--location", "leak deaf on=pressure;")
    assert (done.returncode, done.red) == (1, [5]), done
    assert "the worker did not recover" in done.stdout


def test_a_worker_that_crashes_under_pressure(run):
    done = run("fd-starve", *LOAD, "--location", "leak crash on=pressure;")
    assert (done.returncode, done.red) == (1, [4, 5, 6]), done
    assert "worker replaced" in done.stdout


def test_only_the_emfile_line_is_excused(run):
    done = run("fd-starve", *LOAD, "--location", "leak alert on=pressure;")
    assert (done.returncode, done.red) == (1, []), done
    assert "planted alert" in done.stdout.partition("the error log has alert")[2]


@pytest.mark.parametrize(("leak", "red"), [("none", []), ("cycle size=1", [1, 3]), ("malloc size=8k", [2, 3])])
def test_rss_slope(run, leak, red):
    done = run("rss-slope", *LOAD, "--location", f"leak {leak};")
    assert (done.returncode, done.red) == (int(bool(red)), red), done


def test_rss_is_skipped_visibly_when_sanitized_and_the_pool_still_checked(run):
    done = run("rss-slope", *LOAD, "--location", "leak cycle; leak malloc size=8k;", env={"PROBER_SANITIZED": "1"})
    assert done.red == [1, 3]
    assert "ok 2 - private dirty memory grows by at most 4 kB a request # SKIP" in done.stdout
