"""Confs and builds that do not run the usual master with one quiet worker."""

import signal

import pytest

import proberlib
from proberlib.probe import procfs
from tests import support

QUICK = ("--ops", "40", "--settle", "100")


def hunt(tmp_path, text, *flags, before=()):
    (tmp_path / "a.conf").write_text(text)
    return support.command(*before, support.SCRIPTS / "proberlib", "hunt", tmp_path / "a.conf", *QUICK, *flags)


@pytest.mark.parametrize("off", ["off", "OFF", '"Off"'])
def test_with_no_master_a_reload_fails_at_once_and_nginx_lives(serve, off):
    server = serve(main=f"master_process {off};")
    for reload in (server.reload, lambda: proberlib.signal_wait(server, signal.SIGHUP)):
        with pytest.raises(proberlib.CheckFailed, match="master_process off"):
            reload()
    assert server.get().status == 200 and "SIGHUP" not in server.error_log.read_text()


def test_with_no_master_a_hunt_leaves_out_the_reload(tmp_path):
    done = hunt(tmp_path, support.conf(main="master_process Off;"))
    assert (done.returncode, "Does not apply: reload" in done.stdout) == (0, True), done.stdout


@pytest.mark.parametrize(("name", "status"), [("open-conns", "passed"), ("reload-cycle", "skipped")])
def test_with_no_master_the_bundled_scenarios_hold(run, edited, name, status):
    done = run(edited(name, "nginx.conf", "daemon off;", "daemon off; master_process OFF;"))
    assert (done.returncode, done.outcomes["outcomes"][0]["status"]) == (0, status), done


def test_a_worker_that_its_clock_wakes_every_millisecond_is_read_exactly(serve):
    # So many slots that no reading fits between two ticks.
    server = serve("leak malloc;", main="timer_resolution 1ms;", events="worker_connections 10000;")
    server.get()
    before = server.snapshot()
    woken = procfs.status(before["pid"]).switches
    assert proberlib.delta(before, server.snapshot(), "heap_chunks") == 0
    assert procfs.status(before["pid"]).switches > woken
    for _ in range(5):
        server.get()
    assert proberlib.delta(before, server.snapshot(), "heap_chunks") == 5
