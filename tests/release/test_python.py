"""A program written against the release's Python interface still runs."""

import inspect
import signal
import sys
from operator import attrgetter
from pathlib import Path

import pytest

import proberlib
from tests import support
from tests.release import observe

# Each call as the docs show it. They do not name a parameter that stands before `/`, nor give a default that is `...`.
DOCUMENTED = {
    "Server.start": "conf=None, *, nginx=..., load=..., location=..., http=..., env=..., tunables=..., backend=...",
    "Server.current": "",
    "Server.stop": "self",
    "Server.get": "self, path",
    "Server.request": "self, method, path, *, headers=..., body=..., host=...",
    "Server.connect": "self",
    "Server.reload": "self, *, drain=True",
    "Server.check_log": "self, allow=None",
    "delta": "before, after, gauge",
    "no_growth": "server, *, at_most=0",
    "Baseline": "server, *, master=..., across_reloads=...",
    "Baseline.check": "self, *, at_most=0, exact=False",
    "slope_check": "server, gauge, path=..., *, warmup=10, ops=60, max_per_op=0",
    "signal_wait": "server, signum=signal.SIGHUP, *, pid=None, timeout=10",
    "drain_wait": "server, workers=1, *, timeout=10",
    "starve_fds": "server, path=..., *, check=...",
    "stall_reader": "server, path",
    "hunt": "server, operation, /, *, path=..., ops=800, settle=2000, max_seconds=60, ignore=..., expect_status=..., "
    "show_contents=..., accept=..., fail_in=..., fail_at=..., trace=..., concurrency=..., check=...",
    "watch": "pid, seconds=None, *, every=..., ignore=..., show_contents=..., check=...",
    "FakeUpstream": "script='proto http'",
    "FakeUpstream.stop": "self",
    "run_bounded": "argv, /, *, timeout=..., max_memory=..., memory_mechanism=..., env=..., cwd=..., "
    "stdin=..., stdout=..., stderr=...",
}


def keeps_default(old, new):
    if old.default is old.empty:
        return True
    return new.default is not new.empty and old.default in (..., new.default)


def breaks(documented, function):
    """The parameters that would make a documented call fail, or mean something else."""
    now = dict(inspect.signature(function).parameters)
    positional = dict(enumerate(new.name for new in now.values() if new.kind <= new.POSITIONAL_OR_KEYWORD))
    broken = []
    for place, old in enumerate(inspect.signature(eval(f"lambda {documented}: None")).parameters.values()):
        new = now.pop(positional.get(place) if old.kind is old.POSITIONAL_ONLY else old.name, None)
        has_moved = old.kind is old.POSITIONAL_OR_KEYWORD and positional.get(place) != old.name
        if new is None or has_moved or not keeps_default(old, new):
            broken.append(old.name)
    return broken + [name for name, new in now.items() if new.default is new.empty and "VAR" not in new.kind.name]


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda renamed, b=1, d=0, *, e=0, c=2: 0, []),
        (lambda a, b=2, *, c=2: 0, ["b"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["b"]),
        (lambda a, *, b=1, c: 0, ["b", "c"]),
        (lambda a, b=1, *, d: 0, ["c", "d"]),
    ],
)
def test_the_comparison_allows_only_additions(now, broken):
    assert breaks("a, /, b=1, *, c=...", now) == broken


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_documented_call_keeps_its_parameters(name):
    assert breaks(DOCUMENTED[name], attrgetter(name)(proberlib)) == []


def test_the_exceptions_keep_their_meaning():
    assert issubclass(proberlib.CheckFailed, AssertionError)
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
            assert server.request("POST", "/", headers={"X-A": "b"}, body=b"c", host="d").status == 200
            assert proberlib.delta(before, server.snapshot("fds"), "fds") == 1

        (worker,) = before.workers
        assert list(before.processes) == [before.master, worker]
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
    assert "fds" not in proberlib.Baseline(server, "*").not_measured
    stalling = serve(listen="sndbuf=4k", http="keepalive_requests 1000000;")
    with proberlib.stall_reader(stalling, "/"):
        assert stalling.get("/").status == 200


def test_a_hunt_and_its_findings(serve):
    server = serve("leak file;", server="location /clean { return 404; }")
    quick = {"ops": 20, "settle": 40}
    report = proberlib.hunt(server, "get", path="/", check=False, **quick)
    (finding,) = report.findings
    assert (report.verdict, report.not_measured.keys() & {"fds", "heap_chunks"}) == ("leak", set())
    assert (finding.operation, finding.path, finding.process, finding.gauge) == ("get", "/", "worker", "fds")
    assert (finding.per_op, finding.ops > 0, "/dev/null" in " ".join(finding.evidence)) == (1, True, True)
    (cause,) = report.causes
    assert (cause.kind, cause.owner, cause.accepted, bool(cause.failed)) == ("leak", support.LEAKY.name, False, False)
    assert len(cause.stack) > 1
    accepted = proberlib.hunt(server, "get", accept=[cause.id], **quick)
    assert (accepted.verdict, [(one.id, one.accepted) for one in accepted.causes]) == ("clean", [(cause.id, True)])
    with pytest.raises(proberlib.CheckFailed, match="/dev/null"):
        proberlib.hunt(server, lambda: server.get("/"), **quick)
    assert proberlib.hunt(server, lambda given: given.get("/clean"), expect_status=[404], **quick).verdict == "clean"
    assert proberlib.hunt(server, "get", ignore=["fds"], **quick).verdict == "clean"


def test_a_cause_under_faults_has_the_failed_call(serve, tmp_path):
    server = serve("frozen;", load=[observe.frozen_module(tmp_path)])
    (cause,) = proberlib.hunt(server, "faults", path="/error", check=False).causes
    (released,) = observe.recorded("hunt-faults.json")["causes"]
    assert (cause.id, len(cause.failed) > 1) == (released["id"], True)


def test_a_watch_and_two_snapshots(serve, tmp_path):
    server = serve("leak file;")
    before = proberlib.snapshot(server.pid)
    before.save(tmp_path / "before.json")
    server.get("/")
    for earlier in before, str(tmp_path / "before.json"):
        (change,) = [change for change in proberlib.snapshot(server.pid).since(earlier) if change.gauge == "fds"]
        assert (change.pid, change.role) == (before.workers[0].pid, "worker")
        assert (change.before, change.after, change.amount) == (before["fds"], before["fds"] + 1, 1)
    assert proberlib.watch(server.pid, 0.3, check=False).verdict == "inconclusive"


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
    assert hasattr(memory, "peak") and isinstance(done.mechanism_note, str)
    assert (reaped.signal, reaped.pid > 0, isinstance(reaped.command, str)) == ("SIGTERM", True, True)
    assert "failed" in done.line()


def test_tap_prints_a_line_for_each_check():
    program = """import proberlib
with proberlib.Tap(3) as tap:
    with tap.check("a") as note:
        note("seen")
    with tap.check("b"):
        assert False, "why"
    tap.skip("c", "not here")
"""
    done = support.command(sys.executable, "-c", program)
    lines = [line for line in done.stdout.splitlines() if not line.startswith("#")]
    assert (done.returncode, lines) == (1, ["1..3", "ok 1 - a", "not ok 2 - b", "ok 3 - c # SKIP not here"])
    assert "seen" in done.stdout and "why" in done.stdout
