"""A reading counts only if the process slept from its start to its end."""

import pytest

from proberlib.probe import outside
from proberlib.probe.gauges import Unavailable


def test_a_reading_is_taken_again_if_the_worker_ran_during_it(serve, monkeypatch):
    server = serve("leak file;")
    before, read = server.snapshot("fds").workers[0], outside.Process.read
    requests = [server.get]

    def read_then_disturb(reader, *arguments):
        process = read(reader, *arguments)
        if process.pid == before.pid and requests:
            requests.pop()()
        return process

    monkeypatch.setattr(outside.Process, "read", read_then_disturb)
    assert (server.snapshot("fds")["fds"], requests) == (before.number("fds") + 1, [])


def test_the_memory_of_a_worker_that_never_rests_is_not_believed(serve):
    server = serve("leak hang;")
    reader = outside.OutsideReader(lambda: server.pid, settle_seconds=0.2)
    with server.connect() as client:
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        client.settimeout(0.1)
        with pytest.raises(TimeoutError):
            client.recv(1)
        timers = reader.snapshot(["timers"])["timers"]
    assert isinstance(timers, Unavailable) and "never came to rest" in timers.reason
