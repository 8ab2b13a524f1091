"""A program written against the release's Python interface still runs."""

import signal
import sys
from pathlib import Path

import pytest

import proberlib
from tests import support
from tests.release import observe

SURFACE = observe.recorded("surface.json")


def breaks(released, now):
    """The parameters that would make a call which the release accepted fail, or mean something else."""
    by_name = {parameter["name"]: parameter for parameter in now}
    broken = []
    for place, old in enumerate(released):
        new = by_name.pop(old["name"], {})
        in_place = old["kind"] == "KEYWORD_ONLY" or now[place : place + 1] == [new]
        if not in_place or not old.items() <= new.items():
            broken.append(old["name"])
    return broken + [name for name, new in by_name.items() if "default" not in new and "VAR" not in new["kind"]]


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2: 0, []),
        (lambda a, b=2, *, c=2: 0, ["b"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["b"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
        (lambda a, b=1, *, d: 0, ["c", "d"]),
    ],
)
def test_the_comparison_allows_only_additions(now, broken):
    assert breaks(observe.parameters(lambda a, b=1, *, c=2: 0), observe.parameters(now)) == broken


def test_every_name_is_still_public():
    assert set(SURFACE["names"]) <= set(proberlib.__all__) & set(dir(proberlib))


@pytest.mark.parametrize("name", SURFACE["parameters"])
def test_parameters_keep_their_names_kinds_and_defaults(name):
    assert breaks(SURFACE["parameters"][name], observe.parameters(observe.callables()[name])) == []


def test_the_exceptions_keep_their_bases():
    failure = proberlib.GaugeUnavailable("summary", ["one"])
    assert isinstance(failure, proberlib.CheckFailed) and isinstance(failure, AssertionError)
    assert (failure.summary, failure.evidence) == ("summary", ("one",))
    assert not issubclass(proberlib.ProberError, AssertionError)
    with pytest.raises(proberlib.ProberError):
        proberlib.Server.current()
    with pytest.raises(proberlib.ProberError):
        proberlib.Server.start(location="no_such_directive;")


def test_a_server_and_its_snapshots():
    with proberlib.Server.start(location=support.OK, tunables=False) as server:
        response = server.get("/")
        assert (server.host, response.status, response.body) == ("127.0.0.1", 200, b"ok\n")
        assert response.raw.startswith(response.head) and response.head.startswith(b"HTTP/1.1 200")
        assert isinstance(server.prefix, Path) and server.error_log == server.prefix / "logs" / "error.log"
        before = server.snapshot()
        with server.connect() as connection:
            assert connection.getpeername() == (server.host, server.port)
            server.get()
            assert proberlib.delta(before, server.snapshot("fds"), "fds") == 1

        (worker,) = before.workers
        assert isinstance(before, proberlib.Snapshot) and list(before.processes) == [before.master, worker]
        assert (before.master.pid, before.master.role, worker.role) == (server.pid, "master", "worker")
        assert before["fds"] == before.number("fds") == worker.get("fds") == worker.number("fds")
        assert isinstance(before["heap_chunks"], proberlib.Unavailable) and before["heap_chunks"].reason
        with pytest.raises(proberlib.GaugeUnavailable):
            assert before["heap_chunks"] > 0

        server.reload()
        newest = proberlib.signal_wait(server, signal.SIGHUP)
        proberlib.drain_wait(server, 1)
        assert [worker.pid for worker in server.snapshot().workers] == [newest]
        server.check_log()
    assert not server.prefix.exists()


def test_the_results_of_the_checks(serve):
    server = serve(main="worker_rlimit_nofile 32;", events="accept_mutex_delay 50ms;")
    baseline = proberlib.Baseline(server, "fds", "cycle_used")
    with proberlib.no_growth(server), proberlib.starve_fds(server, "/") as starved:
        assert (starved.limit, starved.held > 0, "(24: " in starved.log_line) == (32, True, True)
    assert starved.recovery_s >= 0
    assert baseline.check(exact=True) == {"fds": 0, "cycle_used": 0}
    slope = proberlib.slope_check(server, "fds", "/", warmup=1, ops=3)
    assert (slope.growth, slope.last) == (0, slope.baseline)
    with proberlib.stall_reader(serve(listen="sndbuf=4k", http="keepalive_requests 1000000;"), "/") as stalled:
        assert stalled.requests > 0 and stalled.unsent > 0


def test_a_hunt_and_its_findings(serve):
    server = serve("leak file;", server="location /clean { return 404; }")
    quick = {"ops": 20, "settle": 40}
    report = proberlib.hunt(server, "get", path="/", check=False, **quick)
    (finding,) = report.findings
    assert (report.verdict, report.not_measured.keys() & {"fds", "heap_chunks"}) == ("leak", set())
    assert (finding.operation, finding.path, finding.process, finding.gauge) == ("get", "/", "worker", "fds")
    assert (finding.per_op, list(finding.evidence)) == (1, [f"{finding.ops} descriptors: /dev/null"])
    with pytest.raises(proberlib.CheckFailed, match="/dev/null"):
        proberlib.hunt(server, lambda: server.get("/"), **quick)
    assert proberlib.hunt(server, lambda given: given.get("/clean"), expect_status=[404], **quick).verdict == "clean"
    assert proberlib.hunt(server, ignore=["fds"], **quick).verdict == "clean"


def test_the_result_of_a_bounded_run():
    done = proberlib.run_bounded(
        ["sh", "-c", "echo $A; pwd >&2; sleep 60 & exit 3"],
        timeout=60,
        max_memory="512M",
        memory_mechanism="watchdog",
        env={"A": "a", "PATH": "/usr/bin:/bin"},
        cwd="/",
    )
    assert (done.name, done.status, done.exit_code, done.returncode, done.signal) == ("sh", "failed", 3, 3, None)
    assert (done.stdout, done.stderr, done.truncated, done.out_of_memory) == ("a\n", "/\n", False, False)
    assert (done.log, done.reason, list(done.warnings), done.duration_s > 0) == (None, None, [], True)
    memory, (reaped,) = done.memory, done.reaped
    assert (memory.limit, memory.mechanism, memory.exceeded, memory.oom_kill) == (512 << 20, "watchdog", False, None)
    assert hasattr(memory, "peak") and "watchdog" in done.mechanism_note
    assert (reaped.signal, reaped.pid > 0, isinstance(reaped.command, str)) == ("SIGTERM", True, True)
    assert done.line().startswith("sh: failed after")


def test_tap_prints_the_same_lines():
    program = """import proberlib
with proberlib.Tap(3) as tap:
    with tap.check("a # TODO") as note:
        note("seen")
    with tap.check("b"):
        assert False, "why"
    tap.skip("c", "not here")
"""
    done = support.command(sys.executable, "-c", program)
    lines = ["1..3", r"ok 1 - a \# TODO", "#   seen", "not ok 2 - b", "#   why", "ok 3 - c # SKIP not here"]
    assert (done.returncode, done.stdout.splitlines()) == (1, lines)
