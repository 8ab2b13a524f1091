"""Whatever keeps the tracer out, the verdict stands and one line says why."""

import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import psutil
import pytest

import proberlib
from proberlib.probe import procfs
from proberlib.trace import ptrace
from proberlib.waiting import wait_until
from tests import support
from tests.support import weekly

BRIEFLY = ("--op", "get", "--ops", "40", "--settle", "50")
HUNT = (support.SCRIPTS / "proberlib", "hunt", "--load", support.LEAKY, "--location", "leak file;", *BRIEFLY)
# Runs the rest of its arguments under a seccomp filter that answers ptrace, call 101, with the first.
FILTERED = """
import ctypes, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 101), (0x06, 0, 0, int(sys.argv[1], 16)), (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
os.execv(sys.argv[2], sys.argv[2:])
"""
OBSTACLES = {
    "a filter that refuses": ((sys.executable, "-c", FILTERED, "50001"), "a seccomp filter forbids ptrace"),
    "a filter that kills": ((sys.executable, "-c", FILTERED, "80000000"), "a seccomp filter forbids ptrace"),
    "another machine": (("/usr/bin/setarch", "i686"), "the tracer knows only x86-64, and this machine is i686"),
}


def reason_for_no_stack(done):
    assert (done.returncode, done.stderr) == (1, ""), done.stdout
    assert "get /: worker fds +1 per operation" in done.stdout
    (line,) = [line for line in done.stdout.replace("\n    ", " ").splitlines() if line.startswith("No stack: ")]
    return line


@pytest.mark.weekly
@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_the_hunt_and_the_doctor_name_the_obstacle(obstacle):
    wrapper, reason = OBSTACLES[obstacle]
    done = support.command(*wrapper, *HUNT)
    assert reason in reason_for_no_stack(done)
    assert f"\ncode not counted: {support.LEAKY.name}: {reason}" in done.stdout
    doctor = support.command(*wrapper, HUNT[0], "doctor")
    assert doctor.returncode == 0
    assert f"gap tracing a hunt will name no stacks: {reason}" in " ".join(doctor.stdout.split())


@pytest.mark.weekly
def test_the_doctor_names_the_objects_without_lines():
    echo = support.MODULES / "ngx_http_echo_module.so"
    said = " ".join(support.command("proberlib", "doctor", "--load", support.LEAKY, "--load", echo).stdout.split())
    assert f"ok tracing a hunt can name stacks, without lines in nginx, {echo.name} (" in said


@pytest.mark.weekly
@support.needs("valgrind")
def test_under_valgrind():
    done = support.command(*HUNT, env={"PROBER_VALGRIND": "valgrind -q --tool=none"})
    assert "runs under valgrind" in reason_for_no_stack(done)


@contextmanager
def debugged(pid):
    """The kernel detaches when the thread ends."""
    attached, done = threading.Event(), threading.Event()
    debugger = threading.Thread(target=lambda: (ptrace.call(ptrace.Action.SEIZE, pid), attached.set(), done.wait()))
    debugger.start()
    try:
        assert attached.wait(10)
        yield
    finally:
        done.set()
        debugger.join()


def test_beside_a_debugger_the_server_is_left_as_it_was(serve):
    server = serve("leak file;")
    with debugged(server.snapshot().workers[0].pid):
        report = proberlib.hunt(server, ops=40, settle=50, check=False)
    assert (report.verdict, report.causes) == ("leak", [])
    assert "is already attached to nginx" in report.trials[0].observation.untraced
    assert len(proberlib.hunt(server, ops=40, settle=50, check=False).causes) == 1


def is_traced(pid):
    return procfs.status_field(pid, "TracerPid") != "0"


def test_an_operation_that_raises_only_while_traced_keeps_its_verdict(serve):
    server = serve("leak file;")
    worker = server.snapshot().workers[0].pid

    def operation():
        assert not is_traced(worker), "too slow"
        return server.get()

    report = proberlib.hunt(server, operation, ops=40, settle=50, check=False)
    assert report.verdict == "leak"
    assert "AssertionError: too slow" in report.trials[0].observation.untraced
    assert (is_traced(worker), server.get().status) == (False, 200)


STALLS_WHILE_TRACED = """
import proberlib, signal, sys
from proberlib.probe.procfs import status_field

# A shell starts a background job with this signal ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
with proberlib.Server.start(load=[sys.argv[1]], location="leak malloc;") as server:
    worker = server.snapshot().workers[0].pid

    def operation():
        server.get()
        if status_field(worker, "TracerPid") != "0":
            print("tracing", flush=True)
            sys.stdin.read()

    proberlib.hunt(server, operation, ops=40, settle=50)
"""


@pytest.mark.parametrize("signum", [signal.SIGKILL, weekly(signal.SIGTERM), weekly(signal.SIGINT)])
def test_a_hunt_that_is_killed_while_tracing_leaves_nothing_running(signum):
    support.skip_if_modules_cannot_load(support.LEAKY)
    argv = [sys.executable, "-c", STALLS_WHILE_TRACED, support.LEAKY]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as hunt:
        assert hunt.stdout.readline() == b"tracing\n"
        family = psutil.Process(hunt.pid).children(recursive=True)
        assert sum(process.name() == "nginx" for process in family) == 2
        os.kill(hunt.pid, signum)
        assert hunt.wait(20) == -signum
    assert wait_until(lambda: not any(procfs.is_alive(process.pid) for process in family), 20)


@pytest.mark.weekly
@support.needs_the_distributions_nginx("a binary with no module built in")
def test_a_healthy_hunt_with_no_module_never_loads_the_tracer():
    done = support.command(sys.executable, "-v", "-m", "proberlib", "hunt", "--location", support.OK, "--ops", "40")
    loaded = re.findall(r"^import '(proberlib\S*)'", done.stderr, re.MULTILINE)
    assert (done.returncode, "proberlib.hunting.measure.trial" in loaded) == (0, True)
    # These hold only data, but for the last, which moves timers without ptrace.
    harmless = {f"proberlib.trace.{name}" for name in ("stack", "code_map", "line_counter", "timers")}
    assert {name for name in loaded if ".trace." in name} <= harmless
    assert not {"proberlib.hunting.explain", "proberlib.trace.tracer"}.intersection(loaded)
