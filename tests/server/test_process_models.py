"""Confs and builds that do not run the usual master with one quiet worker."""

import os
import signal

import pytest

import proberlib
from proberlib.probe import procfs
from tests import support

QUICK = ("--ops", "40", "--settle", "100")
ONE_WORKER = 'prober_drain_wait "$PROBER_SERVER_PID" 1 1000; echo 1..1; echo ok'


def hunt(tmp_path, text, *flags):
    (tmp_path / "a.conf").write_text(text)
    return support.command("proberlib", "hunt", tmp_path / "a.conf", *QUICK, *flags)


@pytest.mark.parametrize("off", ["off", "OFF", '"Off"'])
def test_with_no_master_a_reload_fails_at_once_and_nginx_lives(serve, off):
    server = serve(main=f"master_process {off};")
    for reload in (server.reload, lambda: proberlib.signal_wait(server, signal.SIGHUP)):
        with pytest.raises(proberlib.CheckFailed, match="master_process off"):
            reload()
    assert server.get().status == 200 and "SIGHUP" not in server.error_log.read_text()


@pytest.mark.weekly
def test_with_no_master_a_hunt_leaves_out_the_reload(tmp_path):
    done = hunt(tmp_path, support.conf(main="master_process Off;"))
    assert (done.returncode, "Does not apply: reload" in done.stdout) == (0, True), done.stdout


@pytest.mark.weekly
@pytest.mark.parametrize(
    ("name", "status"), [("fd-starve", "passed"), ("open-conns", "passed"), ("reload-cycle", "skipped")]
)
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


def test_with_no_master_and_no_tcp_listener_boot_does_not_wait_for_one(run_scenario):
    text = support.conf(main="master_process off;").replace("127.0.0.1:@PORT@", "unix:@PREFIX@/a.sock")
    done = run_scenario({"nginx.conf": text, "driver.sh": 'test -S "$PROBER_PREFIX/a.sock"; echo 1..1; echo ok'})
    assert done.returncode == 0, done


@pytest.fixture
def one_cpu():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(allowed)])
    yield max(allowed)
    os.sched_setaffinity(0, allowed)


@pytest.mark.skipif(os.cpu_count() == 1, reason="the machine has one CPU")
def test_auto_starts_a_worker_for_each_cpu_that_we_may_use(one_cpu, serve, run_scenario):
    server = serve(workers="auto", main="worker_cpu_affinity auto;")
    assert [os.sched_getaffinity(worker.pid) for worker in server.snapshot("pid").workers] == [{one_cpu}]
    files = {"nginx.conf": support.conf(workers="auto"), "driver.sh": ONE_WORKER}
    assert run_scenario(files, env={"PROBER_ALLOW_MULTIWORKER": "1"}).returncode == 0
    # Whether a scenario is well formed must not depend on the machine.
    assert "worker_processes is auto" in run_scenario(files).stdout


def test_auto_is_otherwise_left_alone(serve):
    assert len(serve(workers="auto").snapshot("pid").workers) == len(os.sched_getaffinity(0))


@pytest.fixture
def tengine(tmp_path):
    """nginx behind Tengine 2.3.3's banner: it is built on 1.18, which has no -e, and it defaults to many workers."""
    script = tmp_path / "tengine"
    script.write_text(f"""#!/bin/sh
        if [ "$1" = -V ]; then
            echo "Tengine version: Tengine/2.3.3"; echo "nginx version: nginx/1.18.0"
            {support.NGINX} -V 2>&1 | grep '^configure'; exit
        fi
        case " $* " in *" -e "*) echo 'invalid option: "e"' >&2; exit 1; esac
        grep -q worker_processes "$2/$4" || set -- "$@" -g 'worker_processes 3;'
        exec {support.NGINX} "$@" -e stderr
    """)
    script.chmod(0o755)
    return script


def test_tengine_gets_the_defaults_and_the_options_of_its_nginx(tengine, run_scenario):
    with proberlib.Server.start(nginx=tengine) as server:
        assert len(server.snapshot("pid").workers) == 1
    files = {"nginx.conf": support.conf().replace("worker_processes 1;", ""), "driver.sh": ONE_WORKER}
    done = run_scenario(files, "--nginx", tengine)
    assert done.returncode == 0, done
