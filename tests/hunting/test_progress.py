"""The rule for a hang, on small processes of our own."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from proberlib.hunting.measure import progress
from proberlib.probe import procfs
from proberlib.trace import ptrace
from proberlib.waiting import wait_until

RESTS = "select.epoll().poll()"
PATIENCE = 0.2


@pytest.fixture
def start():
    def start(code):
        command = [sys.executable, "-c", f"import select, sys, time\nprint(flush=True)\n{code}"]
        process = running.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stdin=subprocess.PIPE))
        running.callback(process.kill)
        process.stdout.readline()
        return process

    with ExitStack() as running:
        yield start


def hung(pid, patience=PATIENCE):
    return progress.hung(lambda: progress.at_work([pid]), patience)


@pytest.mark.parametrize("code", ["while True: pass", "sys.stdin.read()", "while True: time.sleep(0.001)"])
def test_a_process_that_spins_or_blocks_hangs(start, code):
    pid = start(code).pid
    assert hung(pid) == [pid]


def test_a_process_that_comes_to_rest_or_dies_does_not(start):
    assert hung(start(f"time.sleep(0.05); {RESTS}").pid, 5) == []
    assert hung(start("time.sleep(0.05)").pid, 5) == []


def test_the_time_that_a_tracer_holds_a_process_is_not_its_own(start):
    process = start("while True: pass")
    ptrace.seize(process.pid)
    ptrace.call(ptrace.Action.INTERRUPT, process.pid)
    ptrace.wait(process.pid)
    with pytest.raises(progress.NoProcessorTime):
        hung(process.pid, 0.005)
    ptrace.call(ptrace.Action.DETACH, process.pid)
    process.send_signal(signal.SIGSTOP)
    assert hung(process.pid) == [process.pid]


def test_a_client_waits_on_while_the_server_works_but_not_once_it_rests(start):
    server, waits = start(f"sys.stdin.readline(); time.sleep(0.3); {RESTS}"), []

    def wait(seconds):
        waits.append(seconds)
        if len(waits) == 1:
            server.stdin.write(b"\n")
            server.stdin.flush()
        raise TimeoutError(f"wait {len(waits)}")

    with pytest.raises(TimeoutError, match="wait 2"):
        progress.patiently(wait, 1, [server.pid], 10, last_look=0.5)
    assert waits == [1, 2, 0.5]


def test_an_answer_that_comes_just_after_the_timeout_counts(start):
    pid, answers = start(RESTS).pid, iter([None, "late"])
    assert wait_until(lambda: procfs.rest_mark(pid) is not None, 10)

    def wait(_):
        if answer := next(answers):
            return answer
        raise TimeoutError

    assert progress.patiently(wait, 1, [pid], PATIENCE) == "late"


def test_a_client_does_not_wait_for_a_server_that_hangs(start):
    pid = start("while True: pass").pid

    def wait(_):
        raise TimeoutError

    with pytest.raises(progress.Hung) as error:
        progress.patiently(wait, 1, [pid], PATIENCE)
    assert error.value.pids == [pid]
