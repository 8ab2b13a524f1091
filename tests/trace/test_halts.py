import os
import signal

import pytest

from proberlib.probe import procfs
from proberlib.trace.halts import Halts
from proberlib.trace.tracer import Tracer
from proberlib.waiting import wait_until
from tests.support import weekly
from tests.trace.conftest import line_of, only_cause


def test_a_crash_has_its_signal_address_and_line(trace):
    halt = only_cause(trace("leak null every=20;")).sightings[0].what
    assert (halt.kind, halt.signal, halt.address) == ("crash", "SIGSEGV", 24)
    assert line_of(halt.stack[0]) == "nothing[24] = 1;"


def test_a_call_through_a_null_pointer_names_the_caller(trace):
    halt = only_cause(trace("leak wild_call;")).sightings[0].what
    assert (halt.address, line_of(halt.stack[0])) == (0, "nobody(rule, r);")


def test_a_signal_that_the_worker_raised_has_no_address(trace):
    cause = only_cause(trace("leak crash;"))
    assert cause.sightings[0].what.address is None
    assert line_of(cause.source_line) == "raise(SIGSEGV);"


@pytest.mark.parametrize("kind", ["hang", weekly("spin")])
def test_a_hang_names_the_function_that_never_returns(trace, kind):
    cause = only_cause(trace(f"leak {kind};", env={"PROBER_PROBE_TIMEOUT": "0.5"}))
    assert (cause.kind, cause.source_line.function) == ("hang", f"leaky_plant_{kind}")


def test_a_worker_that_is_stopped_again_before_it_could_go_on_still_gives_its_stack(serve, monkeypatch):
    def kill(pid, signum):
        # The kernel drops a SIGCONT that is still pending when a SIGSTOP comes.
        if signum == signal.SIGCONT and not dropped:
            dropped.append(signum)
        else:
            real_kill(pid, signum)

    server, halts, real_kill, dropped = serve(), Halts(), os.kill, []
    worker = server.snapshot("pid")["pid"]
    with Tracer(server.pid, [worker], [halts]):
        os.kill(worker, signal.SIGSTOP)
        assert wait_until(lambda: procfs.is_stopped(worker), 10)
        monkeypatch.setattr(os, "kill", kill)
        assert halts.where_stuck(worker, 5)
    assert dropped


def test_a_death_by_a_signal_with_no_name_is_noted(serve):
    server, halts, signum = serve(), Halts(), signal.SIGRTMIN + 3
    worker = server.snapshot("pid")["pid"]
    with Tracer(server.pid, [worker], [halts]):
        os.kill(worker, signum)
        assert wait_until(lambda: halts.deaths, 10)
    assert [death.signal for death in halts.deaths] == [f"signal {signum}"]
