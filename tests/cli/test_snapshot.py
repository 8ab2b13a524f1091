import json
import os
import shutil

import pytest

from proberlib.probe import gauges
from tests import support


def test_a_workers_pid_shows_the_whole_server(serve):
    server = serve(workers=2, http="limit_conn_zone $uri zone=z:1m;")
    seen = server.snapshot()
    done = support.command("proberlib", "snapshot", seen.workers[0].pid, "--json")
    processes = json.loads(done.stdout)["processes"]
    assert [(p["pid"], p["role"]) for p in processes] == [(p.pid, p.role) for p in seen.processes]
    worker = processes[1]
    assert {gauge.path for gauge in gauges.ALL} <= worker["gauges"].keys() | worker["unavailable"].keys()
    assert worker["gauges"]["pool.cycle_used"] == seen.workers[0].get("cycle_used")
    assert worker["gauges"]["zones.z.size"] == 1 << 20


def test_the_table_gives_each_reason_once(serve):
    done = support.command("proberlib", "snapshot", serve(tunables=False).pid)
    assert done.returncode == 0
    assert done.stdout.split()[:3] == ["gauge", "master", "worker"]
    assert done.stdout.count("start nginx with GLIBC_TUNABLES") == 1


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_where_memory_is_refused_proc_gauges_still_work_and_the_cure_is_named(serve):
    server = serve(main="user nobody nogroup;")
    without_ptrace = (shutil.which("setpriv"), "--bounding-set=-sys_ptrace", support.SCRIPTS / "proberlib")
    worker = json.loads(support.command(*without_ptrace, "snapshot", server.pid, "--json").stdout)["processes"][1]
    assert (worker["role"], worker["gauges"]["fds"]) == ("worker", server.snapshot("fds")["fds"])
    assert "CAP_SYS_PTRACE" in worker["unavailable"]["pool.cycle_used"]
    assert -1 not in worker["gauges"].values()


@pytest.mark.parametrize(
    ("pid", "message"),
    [(os.getpid, "is not an nginx"), (lambda: 2**30, "no process"), (lambda: 1, "refusing"), (str, "whole number")],
)
def test_anything_but_an_nginx_exits_2(pid, message):
    done = support.command("proberlib", "snapshot", pid())
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)
