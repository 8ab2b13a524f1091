import os
import resource
import signal
from contextlib import contextmanager

import pytest

import proberlib
from proberlib.cli.helper import server_at
from proberlib.oracles import starvation
from proberlib.probe import procfs
from proberlib.waiting import wait_until

STARVABLE = {"main": "worker_rlimit_nofile 32;", "events": "accept_mutex_delay 20ms;"}


@pytest.mark.parametrize(
    "parts",
    [{}, {"workers": 3}, {"workers": 3, "listen": "reuseport"}, {"listen": "deferred"}, {"listen": "backlog=8"}, "tls"],
    ids=str,
)
def test_every_worker_is_starved_and_everything_comes_back(serve, tls, parts):
    server = serve(**STARVABLE, **(tls if parts == "tls" else parts))
    server.get()
    with proberlib.no_growth(server), proberlib.starve_fds(server) as starved:
        assert [worker.number("fds") for worker in server.snapshot("fds").workers] == [32] * len(
            server.snapshot("pid").workers
        )
        assert "(24: Too many open files)" in starved.log_line
        assert starved.held > 10
    assert 0 < starved.recovery_s < 60
    server.check_log()


def test_the_default_accept_delay_is_waited_out(serve):
    with proberlib.starve_fds(serve(main="worker_rlimit_nofile 32;")) as starved:
        assert starved.limit == 32


def test_a_handler_that_needs_a_descriptor_may_answer_500(serve):
    server = serve("index index.html;", **STARVABLE)
    with proberlib.starve_fds(server, check=(steps := Steps())):
        assert procfs.descriptors(server.snapshot("pid")["pid"]) == list(range(32))
    assert (steps.red, steps.said[3]) == ([], "the earlier connection got 500, as its handler had no descriptor either")


def test_an_earlier_emfile_line_is_no_witness(serve, monkeypatch):
    server = serve(**STARVABLE)
    with proberlib.starve_fds(server):
        pass
    monkeypatch.setattr(starvation, "_WITNESS_SECONDS", 0.2)
    server.error_log.rename(server.prefix / "logs" / "old.log")
    server.error_log.write_text((server.prefix / "logs" / "old.log").read_text())
    with pytest.raises(AssertionError, match="no new EMFILE line"), proberlib.starve_fds(server):
        pass


def test_connections_are_released_when_the_block_raises(serve):
    server = serve(**STARVABLE)
    ours = os.listdir("/proc/self/fd")
    with proberlib.no_growth(server, "fds"), pytest.raises(KeyboardInterrupt), proberlib.starve_fds(server):
        raise KeyboardInterrupt
    assert len(os.listdir("/proc/self/fd")) <= len(ours) + 1


def test_the_number_held_is_bounded(serve):
    server = serve(main="worker_rlimit_nofile 1500;", workers=3, events="worker_connections 2000;")
    with pytest.raises(AssertionError, match="not low enough"), proberlib.starve_fds(server):
        pass


class Steps:
    """A `check` for starve_fds that plants a fault before a step, and keeps what each step said."""

    def __init__(self, **faults):
        self._faults = faults
        self.said, self.red = [], []

    @contextmanager
    def __call__(self, _description):
        number = len(self.said) + 1
        self._faults.get(f"before_{number}", lambda: None)()
        try:
            yield self.said.append
        except proberlib.CheckFailed as failure:
            self.said.append(str(failure))
            self.red.append(number)


def append(server, message):
    with server.error_log.open("a") as log:
        print(f"2026/01/01 00:00:00 [crit] 1#1: {message}", file=log)


def starve(server, **faults):
    steps = Steps(**faults)
    with proberlib.starve_fds(server, check=steps):
        pass
    return steps


@pytest.mark.parametrize("status", [404, 500])
def test_an_answer_that_changes_under_pressure_fails_that_step(serve, tmp_path, status):
    flag = tmp_path / "flag"
    server = serve(f"if (-f {flag}) {{ return {status}; }} return 200;", **STARVABLE)

    def plant():
        flag.touch()
        # Only a 5xx is excused by the handler's own want of a descriptor.
        append(server, 'open() "/a" failed (24: Too many open files)' * (status < 500))

    during, after = starve(server, before_4=plant, before_5=flag.unlink), starve(server, before_5=flag.touch)
    assert (during.red, after.red) == ([4], [5])
    assert f"got status {status}, not 200" in during.said[3]
    assert f"clients got status [{status}, {status}], not 200" in after.said[4]


@pytest.mark.parametrize("source", ["outside", "probe"])
def test_one_free_slot_tells_starvation_from_slot_exhaustion(serve, source):
    def with_free_slots(free):
        events = f"{STARVABLE['events']} worker_connections {full + free};"
        server = serve(main=STARVABLE["main"], events=events, probe=True)
        return starve(server if source == "outside" else server_at(server.host, str(server.port)))

    at_rest = serve(probe=True).snapshot()
    full = 32 - at_rest["fds"] + at_rest["connections_used"]
    one, none, too_few = map(with_free_slots, (1, 0, -4))
    assert (one.red, one.said[2:4]) == ([], ["1 slots free", "the earlier connection got 200"])
    assert none.said[2].startswith("no connection slot is free")
    assert too_few.red == [2, 3, 4, 5]
    assert "slots ran out first" in too_few.said[1] and "slot exhaustion" in too_few.said[2]
    assert too_few.said[3] == too_few.said[4] == "not reached: the worker was never out of descriptors"


def test_through_a_probe_every_worker_is_starved_too(serve):
    server = serve(**STARVABLE, workers=2, listen="reuseport", probe=True)
    with proberlib.starve_fds(server_at(server.host, str(server.port))):
        assert server.snapshot("fds")["fds"] == 2 * 32


def test_without_a_readable_log_no_step_passes(serve):
    server = serve(**STARVABLE)
    server.error_log.unlink()
    steps = starve(server)
    assert (steps.red, "cannot be read" in steps.said[0]) == ([1, 2, 3, 4, 5], True)


def test_a_limit_that_moves_during_the_run_is_noticed(serve):
    server = serve(events=STARVABLE["events"])
    worker, hard = server.snapshot("pid")["pid"], resource.getrlimit(resource.RLIMIT_NOFILE)[1]

    def limit(soft):
        return lambda: resource.prlimit(worker, resource.RLIMIT_NOFILE, (soft, hard))

    limit(32)()
    # The request waits until the worker accepts again.
    raised = starve(server, before_4=lambda: (limit(64)(), server.get()))
    assert (raised.red, "a new client was answered" in raised.said[3]) == ([4], True)
    limit(32)()
    assert "24 of 32 descriptors and no further: it stopped accepting" in starve(server, before_2=limit(24)).said[1]


@pytest.mark.parametrize(("step", "said"), [(2, "1 descriptors to spare"), (4, "should have no descriptor")])
def test_a_table_that_frees_a_place_is_not_starved(serve, monkeypatch, step, said):
    server = serve(**STARVABLE)

    def plant():
        append(server, "accept4() failed (24: Too many open files)")
        monkeypatch.setattr(starvation.DescriptorTables, "fill", lambda _: True)
        monkeypatch.setattr(starvation.DescriptorTables, "missing", lambda _: 1)

    assert said in starve(server, **{f"before_{step}": plant}).said[step - 1]


def test_a_worker_that_never_accepts_again_has_not_recovered(serve, monkeypatch):
    monkeypatch.setattr(starvation, "_RECOVERY_SECONDS", 0.2)
    steps = starve(serve("leak deaf on=pressure;", **STARVABLE))
    assert (steps.red, "did not recover" in steps.said[4]) == ([5], True)


def test_a_worker_or_a_server_that_is_gone_fails_the_step(serve):
    server = serve(**STARVABLE)
    worker = server.snapshot("pid")["pid"]

    def kill():
        os.kill(worker, signal.SIGKILL)
        assert wait_until(lambda: not os.path.exists(f"/proc/{worker}"), 10)

    assert f"worker {worker} died" in starve(server, before_2=kill).said[1]
    assert "refused" in starve(server, before_2=server.stop).said[1]
    with pytest.raises(proberlib.CheckFailed, match="before any pressure"):
        starve(server)


@pytest.mark.parametrize("source", ["outside", "probe"])
def test_the_free_slots_are_those_of_the_worker_that_has_the_fewest(serve, source):
    server, steps = serve(**STARVABLE, workers=2, listen="reuseport", probe=True), Steps()
    resource.prlimit(server.snapshot("pid").workers[0].pid, resource.RLIMIT_NOFILE, (28, 32))
    with proberlib.starve_fds(server if source == "outside" else server_at(server.host, str(server.port)), check=steps):
        free = [worker.number("free") for worker in server.snapshot("free").workers]
    assert (steps.red, steps.said[2], max(free) - min(free)) == ([], f"{min(free)} slots free", 4)


def test_through_a_probe_a_server_without_a_master_is_starved_too(serve):
    server = serve(main=f"master_process off; {STARVABLE['main']}", events=STARVABLE["events"], probe=True)
    assert starve(server_at(server.host, str(server.port))).red == []
