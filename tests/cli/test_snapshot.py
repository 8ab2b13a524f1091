import json
import os
import re
import shutil

import pytest

import proberlib
from proberlib.probe import gauges
from tests import support, warm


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
    done = warm.proberlib("snapshot", pid())
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)


def test_since_prints_only_what_changed_even_without_the_tunables(serve, tmp_path):
    server = serve("leak file; leak malloc size=2000; leak slab;", http="leaky_zone z 1m;", workers=1, tunables=False)
    server.get()
    saved = support.command("proberlib", "snapshot", server.pid, "--json").stdout
    (tmp_path / "a.json").write_text("\ufeff" + saved, newline="\r\n")
    for _ in range(20):
        server.get()
    done = support.command("proberlib", "snapshot", server.pid, "--since", tmp_path / "a.json")
    changes = {words[-4]: words[-1] for words in map(str.split, done.stdout.splitlines()) if words[-1][0] == "+"}
    assert (done.returncode, changes["fds"], changes["rough_heap_chunks"], changes["shm_bytes"]) == (
        0,
        "+20",
        "+20",
        "+640",
    )
    assert "timers" not in done.stdout
    assert "Not compared: heap_chunks, heap_bytes: " in done.stdout

    server.reload()
    report = json.loads(
        support.command("proberlib", "snapshot", server.pid, "--since", tmp_path / "a.json", "--json").stdout
    )
    assert (len(report["gone"]), len(report["new"])) == (1, 1)
    assert "worker" not in {change["role"] for change in report["changes"]}


def test_since_from_python(serve, tmp_path):
    server = serve("leak timer;")
    (before := proberlib.snapshot(server.pid)).save(tmp_path / "a.json")
    server.get()
    for earlier in before, tmp_path / "a.json":
        assert [one.amount for one in proberlib.snapshot(server.pid).since(earlier) if one.gauge == "timers"] == [1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ((support.ROOT / "tests/release/recorded/snapshot.json").read_text(), "no process in common"),
        ('{"version": 2}', "upgrade proberlib"),
        *((text, "is not the output of") for text in ("", "[]", "gauge master", '{"version": 1, "processes": [7]}')),
    ],
    ids=["released", "newer", "empty", "list", "table", "damaged"],
)
def test_a_file_that_cannot_be_compared(serve, tmp_path, text, message):
    (tmp_path / "a.json").write_text(re.sub(r'"pid": \d+', '"pid": 0', text))
    done = warm.proberlib("snapshot", serve().pid, "--since", tmp_path / "a.json")
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True), done
