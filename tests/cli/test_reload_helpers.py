"""prober_signal_wait and prober_drain_wait."""

import json
import os
import signal

import pytest

import proberlib
from proberlib.probe import procfs
from proberlib.waiting import wait_until
from tests import support


def signal_wait(server, sig="HUP", pid=None, timeout_ms=10000, **options):
    return support.command(
        "prober_signal_wait", sig, pid or server.pid, server.host, server.port, timeout_ms, **options
    )


def drain_wait(server, workers=1, timeout_ms=10000, **options):
    return support.command("prober_drain_wait", server.pid, workers, timeout_ms, **options)


def workers_of(server):
    return {worker.pid for worker in server.snapshot("pid").workers}


@pytest.mark.parametrize(("sig", "workers"), [("HUP", 1), ("SIGHUP", 4), ("1", 1)])
def test_after_signal_wait_only_new_workers_answer(serve, sig, workers):
    server = serve(workers=workers)
    old = workers_of(server)
    done = signal_wait(server, sig)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not old & {json.loads(server.get("/__probe").body)["pid"] for _ in range(30)}
    assert (drain_wait(server, workers).returncode, len(procfs.children(server.pid))) == (0, workers)


def test_signal_wait_returns_while_an_old_worker_serves_and_drain_wait_does_not(serve):
    server = serve()
    with server.connect() as client:
        client.sendall(b"GET / HTTP/1.0\r\n")
        assert signal_wait(server).returncode == 0
        # Not even when the count happens to be right.
        for workers in (1, 2):
            done = drain_wait(server, workers, 100)
            assert (done.returncode, done.stdout, "is still shutting down" in done.stderr) == (1, "", True)
        client.sendall(b"\r\n")
        assert client.recv(100).startswith(b"HTTP/1.1 200")
    assert drain_wait(server).returncode == 0


def test_a_rejected_reload_fails_among_several_workers_and_quotes_nginx(serve):
    server = serve(workers=4, listen="reuseport")
    with (server.prefix / "conf" / "nginx.conf").open("a") as conf:
        conf.write("bogus;\n")
    done = signal_wait(server)
    assert (done.returncode, done.stdout) == (1, "")
    assert "[emerg]" in done.stderr
    assert 'unknown directive "bogus"' in done.stderr


def test_a_signal_that_brings_no_new_worker_times_out(serve):
    done = signal_wait(serve(workers=4, listen="reuseport"), "USR1", timeout_ms=200, env={"PROBER_TIMEOUT_SCALE": "2"})
    assert (done.returncode, "within 0.4 s" in done.stderr) == (1, True)


def test_a_killed_worker_is_waited_for_until_its_successor_answers(serve):
    server = serve()
    (old,) = workers_of(server)
    assert {proberlib.signal_wait(server, signal.SIGKILL, pid=old)} == workers_of(server) != {old}


def test_nothing_is_sent_if_no_worker_answers_first(serve):
    server, down = serve(), serve()
    down.stop()
    old = workers_of(server)
    assert signal_wait(down, pid=server.pid).returncode == 1
    assert workers_of(server) == old


def test_under_the_runner_no_probe_location_is_needed(run_scenario):
    conf = support.conf().replace("location = /__probe { @PROBE@ }", "")
    driver = "prober_signal_wait HUP $PROBER_SERVER_PID $AT 9000; prober_drain_wait $PROBER_SERVER_PID 1 9000"
    done = run_scenario({"nginx.conf": conf, "driver.sh": driver})
    assert done.returncode == 0, done
    assert (done.output / "logs" / "case.error.log").read_text().count("start worker processes") == 2


def test_drain_wait_straight_after_a_bare_kill_waits_for_the_reload(serve):
    server = serve()
    for _ in range(5):
        old = workers_of(server)
        os.kill(server.pid, signal.SIGHUP)
        proberlib.drain_wait(server)
        assert not old & set(procfs.children(server.pid))


def test_a_master_with_a_signal_pending_is_not_drained(serve):
    server = serve()
    os.kill(server.pid, signal.SIGSTOP)
    os.kill(server.pid, signal.SIGHUP)
    done = drain_wait(server, timeout_ms=100)
    os.kill(server.pid, signal.SIGCONT)
    assert (done.returncode, "signal pending" in done.stderr) == (1, True)


def test_a_dead_master_is_not_drained(serve):
    server = serve()
    os.kill(server.pid, signal.SIGTERM)
    assert wait_until(lambda: not procfs.is_alive(server.pid), 10)
    done = drain_wait(server, 0)
    assert (done.returncode, "is not running" in done.stderr) == (1, True)


def test_cache_helpers_may_be_counted_or_not(serve):
    server = serve(http="proxy_cache_path cache keys_zone=cache:1m;")
    assert signal_wait(server).returncode == 0
    assert [drain_wait(server, workers).returncode for workers in (1, 2)] == [0, 0]
    assert [drain_wait(server, workers, 50).returncode for workers in (0, 4)] == [1, 1]


@pytest.mark.parametrize(
    "words",
    [
        # Signal 0 sends nothing, so a broken guard would do no harm.
        *(("prober_signal_wait", "0", pid, "127.0.0.1", "PORT", "100") for pid in ("1", "0", "-1", "", "x")),
        ("prober_signal_wait", "NOPE", "PID", "127.0.0.1", "PORT", "100"),
        ("prober_signal_wait", "0", "PID", "127.0.0.1", "70000", "100"),
        ("prober_signal_wait", "0", "PID", "127.0.0.1", "PORT", "5s"),
        ("prober_drain_wait", "1", "1", "100"),
        ("prober_drain_wait", "PID", "-1", "100"),
        ("prober_drain_wait", "PID", "1"),
        ("prober_fd_starve", "127.0.0.1"),
        ("prober_fd_starve", "127.0.0.1", "PORT", "true"),
    ],
    ids=" ".join,
)
def test_bad_arguments_exit_64_since_2_means_skip(serve, words):
    server = serve()
    done = support.command(*({"PID": server.pid, "PORT": server.port}.get(word, word) for word in words))
    assert (done.returncode, done.stdout) == (64, "")
    assert done.stderr.startswith(f"{words[0]}: ")
