import os
from contextlib import contextmanager

import pytest

import proberlib
from proberlib.probe import procfs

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
    assert starved.recovery_s > 0
    server.check_log()


def test_the_default_accept_delay_is_waited_out(serve):
    with proberlib.starve_fds(serve(main="worker_rlimit_nofile 32;")) as starved:
        assert starved.limit == 32


def test_a_handler_that_needs_a_descriptor_may_answer_500(serve):
    server = serve("index index.html;", **STARVABLE)
    with proberlib.starve_fds(server):
        assert procfs.descriptors(server.snapshot("pid")["pid"]) == list(range(32))


def test_an_earlier_emfile_line_is_no_witness(serve):
    server = serve(**STARVABLE)
    with proberlib.starve_fds(server):
        pass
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


def starve(server, **faults):
    steps = Steps(**faults)
    with proberlib.starve_fds(server, check=steps):
        pass
    return steps


@pytest.mark.parametrize("status", [404, 500])
def test_an_answer_that_changes_under_pressure_fails_that_step(serve, tmp_path, status):
    flag = tmp_path / "flag"
    server = serve(f"if (-f {flag}) {{ return {status}; }} return 200;", **STARVABLE)
    during, after = starve(server, before_4=flag.touch, before_5=flag.unlink), starve(server, before_5=flag.touch)
    assert (during.red, after.red) == ([4], [5])
    assert f"got status {status}, not 200" in during.said[3]
    assert f"clients got status [{status}, {status}], not 200" in after.said[4]
