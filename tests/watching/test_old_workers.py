"""Workers that stay after a reload."""

import socket
from contextlib import ExitStack

import pytest

from proberlib.probe import procfs
from proberlib.waiting import wait_until
from tests import support
from tests.watching.cases import DEADLINE, Case, InSteps, found, start

UPGRADE = b"Upgrade: websocket\r\nConnection: upgrade\r\n\r\n"


def reload_without_draining(server):
    [old] = procfs.workers_of(server.pid)
    server.reload(drain=False)
    assert wait_until(lambda: procfs.role_by_title(old) == "retiring" and procfs.workers_of(server.pid), DEADLINE)
    assert wait_until(lambda: procfs.are_at_rest(procfs.children(server.pid)), DEADLINE)


def test_an_old_worker_that_never_leaves(tmp_path):
    with start(Case(support.OK, "leaky_linger;"), tmp_path) as server:
        server.get()
        reload_without_draining(server)
        watch = InSteps(server)
        assert found(watch.take(2).report()) == {}
        report = watch.take(30).report()
    assert "timer with handler leaky_" in found(report)["retiring_workers"]
    assert report.run.watched.hunt.endswith("--op reload")


def watch_websockets(folder, reloads, main="", *, over_unix_socket=False):
    """Each worker gets a client that stays, and is then replaced."""
    with ExitStack() as sockets:
        backend = sockets.enter_context(socket.socket(socket.AF_UNIX))
        backend.bind(str(folder / "b"))
        backend.listen()
        backend.settimeout(DEADLINE)
        location = (
            f"proxy_pass http://unix:{folder}/b; proxy_http_version 1.1; proxy_read_timeout 1h;"
            " proxy_set_header Upgrade websocket; proxy_set_header Connection upgrade;"
        )
        http = f"server {{ listen unix:{folder}/f; location / {{ {location} }} }}"
        with start(Case(location, http), folder, main=f"user root; {main}") as server, ExitStack() as clients:
            watch = InSteps(server).take(1)
            for _ in range(reloads):
                if over_unix_socket:
                    client = clients.enter_context(socket.socket(socket.AF_UNIX))
                    client.connect(str(next(path for path in server.prefix.rglob("*") if path.is_socket())))
                else:
                    client = clients.enter_context(server.connect())
                client.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n" + UPGRADE)
                upstream = clients.enter_context(backend.accept()[0])
                upstream.recv(1000)
                upstream.sendall(b"HTTP/1.1 101 Switching Protocols\r\n" + UPGRADE)
                assert client.recv(1000).startswith(b"HTTP/1.1 101")
                reload_without_draining(server)
                watch.take(3)
            return watch.take(28).report()


def test_old_workers_that_websockets_keep_are_the_one_finding(tmp_path):
    report = watch_websockets(tmp_path, 5)
    assert list(found(report)) == ["retiring_workers"]
    assert "pile up, more with each reload: 5 old workers with 10 open connections" in found(report)["retiring_workers"]
    assert "set worker_shutdown_timeout" in found(report)["retiring_workers"]
    assert report.run.watched.hunt is None


def test_old_workers_that_the_conf_will_end_are_no_finding(tmp_path):
    assert found(watch_websockets(tmp_path, 5, "worker_shutdown_timeout 1h;")) == {}


@pytest.mark.parametrize("over_unix_socket", [False, True])
def test_an_old_worker_may_wait_for_its_client(tmp_path, over_unix_socket):
    report = watch_websockets(tmp_path, 1, over_unix_socket=over_unix_socket)
    assert found(report) == {}
    assert "Still shutting down: 1 old worker with 2 open connections" in report.run.remarks[0]
