"""A reading counts only if the process slept from its start to its end."""

import os
import signal

import pytest

from proberlib.probe import outside, procfs
from proberlib.probe.gauges import Unavailable
from proberlib.probe.readers import timers as timers_reader
from proberlib.waiting import wait_until


def disturbed(server, monkeypatch, disturbances):
    """The worker's timers, with one of the disturbances after each reading. The gauge needs the worker at rest."""
    worker, read = server.snapshot("pid")["pid"], outside.Process.read

    def read_then_disturb(process, *arguments):
        reading = read(process, *arguments)
        if process.pid == worker and disturbances:
            disturbances.pop()()
            assert wait_until(lambda: procfs.rest_mark(worker), 10)
        return reading

    monkeypatch.setattr(outside.Process, "read", read_then_disturb)
    return server.snapshot("timers").number("timers")


def test_a_reading_is_taken_again_until_the_worker_has_slept_through_it(serve, monkeypatch):
    server = serve("leak timer;")
    assert disturbed(server, monkeypatch, [server.get] * 3) == 3


def test_wakings_that_change_nothing_do_not_prevent_a_reading(serve, monkeypatch):
    server = serve()
    wakings = [server.get] * 9
    assert (disturbed(server, monkeypatch, wakings), len(wakings)) == (0, 7)


@pytest.mark.parametrize(
    ("marks", "readings"),
    [([1, 1], 1), ([None, None, 1, 1], 1), ([1, None, 2, None, 3, 3], 3)],
    ids=["at rest", "busy before", "busy after"],
)
def test_a_process_that_is_seen_at_work_is_read_again(serve, monkeypatch, marks, readings):
    server, marks, read = serve(), marks.copy(), outside.Process.read
    rest_mark, pids = procfs.rest_mark, []
    monkeypatch.setattr(procfs, "rest_mark", lambda pid: marks.pop(0) if pid == server.pid else rest_mark(pid))
    monkeypatch.setattr(outside.Process, "read", lambda self, *rest: pids.append(self.pid) or read(self, *rest))
    server.snapshot("fds")
    assert (pids.count(server.pid), marks) == (readings, [])


def test_the_memory_of_a_worker_that_never_rests_is_not_believed(serve):
    server = serve("leak hang;")
    worker = server.snapshot("pid")["pid"]
    reader = outside.OutsideReader(lambda: server.pid, settle_seconds=0.2)
    with server.connect() as client:
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        client.settimeout(0.1)
        with pytest.raises(TimeoutError):
            client.recv(1)
        timers = reader.snapshot(["timers"])["timers"]
    os.kill(worker, signal.SIGKILL)
    assert isinstance(timers, Unavailable) and "never came to rest" in timers.reason


def test_a_reading_is_kept_for_just_as_long_as_the_worker_sleeps(serve, monkeypatch):
    server, read, pids = serve("leak timer;"), timers_reader.read, []
    assert server.snapshot("timers")["timers"] == 0
    monkeypatch.setattr(timers_reader, "read", lambda process: pids.append(process.pid) or read(process))
    assert (server.snapshot("timers")["timers"], pids) == (0, [])
    server.get()
    assert server.snapshot("timers")["timers"] == 1


def test_a_zone_is_read_again_whichever_worker_has_woken(serve):
    server = serve("leak slab;", workers=4, listen="reuseport", http="leaky_zone z 1m;")
    sizes = []
    for _ in range(20):
        server.get()
        sizes.append(server.snapshot("shm_bytes")["shm_bytes"])
    assert sizes == list(range(sizes[0], sizes[0] + 20 * 32, 32))
