"""`proberlib watch` on real servers under `ab`, which run without our tunables."""

import itertools
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import threading
import zlib
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import pytest

import proberlib
from proberlib.probe import procfs
from proberlib.probe.memory import Memory
from proberlib.verdict.decide import Policy, decide
from proberlib.waiting import wait_until
from proberlib.watching.followed import Followed
from proberlib.watching.readings import Look
from proberlib.watching.watch import Watch
from tests import support
from tests.watching.cases import HEALTHY, Case, busy, start

SECONDS = 1.5
needs_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv")


def watched(server, seconds=SECONDS, **options):
    return proberlib.watch(server.pid, seconds, check=False, **options)


def convicted(server, gauge=None, **options):
    """On a crowded machine a short watch may see too little, and then says to watch for longer."""
    for seconds in SECONDS, 2 * SECONDS, 4 * SECONDS:
        report = watched(server, seconds, **options)
        if any(gauge in (None, finding.gauge) for finding in report.findings):
            break
    return report


def found(report):
    return {finding.gauge: "\n".join(finding.evidence) for finding in report.findings}


def states(report):
    return {row.key.gauge: row.trend for row in report.run.watched.rows if row.key.process == "worker"}


@contextmanager
def repeating(action):
    done = threading.Event()

    def repeat():
        while not done.wait(0.002):
            with suppress(OSError):
                action()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("name", HEALTHY)
def test_a_busy_healthy_server_raises_no_alarm(tmp_path, tls, name):
    with start(HEALTHY[name], tmp_path, tls) as server, busy(server, HEALTHY[name]):
        for seconds in SECONDS, 2 * SECONDS, 4 * SECONDS:
            report = watched(server, seconds)
            # Only a watch that saw too little is repeated, never one that raised an alarm.
            if report.findings or "unknown" not in (states(report)["fds"], states(report)["heap_chunks"]):
                break
    assert (report.findings, report.not_measured) == ([], {})
    assert states(report)["fds"] != "unknown" != states(report)["heap_chunks"]


@pytest.mark.parametrize(
    ("kind", "gauge", "evidence"),
    [
        ("malloc size=16", "heap_chunks", r"^\d+ blocks of 32 bytes$"),
        ("file path=/etc/passwd every=50", "fds", r"descriptors: /etc/passwd\nat this rate it reaches its limit of"),
        ("timer every=10", "timers", "timers with handler leaky_forgotten_timer"),
        ("slab", "shm_bytes", r'slots of 32 bytes in zone "z"\n.* its limit of 67108864 in \d+ '),
        ("pool", "pool_bytes", "which outlives requests"),
        ("cycle", "cycle_used", "bytes of the cycle pool"),
    ],
)
def test_a_leak_under_load_is_named(tmp_path, kind, gauge, evidence):
    case = Case(f"leak {kind};", "leaky_zone z 64m;", keep_alive=True)
    with start(case, tmp_path, main="worker_rlimit_nofile 16000;") as server, busy(server, case):
        report = convicted(server)
    assert (report.verdict, list(found(report))) == ("leak", [gauge]), states(report)
    assert re.search(evidence, found(report)[gauge])


def test_forgotten_requests_are_told_from_clients_and_the_slots_are_counted_down(tmp_path):
    def ask_and_leave():
        with server.connect() as client:
            client.sendall(b"GET /stuck HTTP/1.1\r\nHost: a\r\n\r\n")
            client.recv(100)

    with start(Case("leak request every=8;"), tmp_path) as server, repeating(ask_and_leave):
        report = convicted(server)
    assert re.search(r'"GET /stuck HTTP/1.1"\n.* limit of 1024 in', found(report)["connections_used"])


def test_more_and_more_clients_are_no_leak(tmp_path):
    clients = []
    with start(HEALTHY["static"], tmp_path) as server, repeating(lambda: clients.append(server.connect())):
        report = watched(server)
    for client in clients:
        client.close()
    assert (report.verdict, states(report)["fds"]) == ("inconclusive", "with load")


def test_the_command_its_reports_and_the_hunt_that_it_suggests(tmp_path):
    case = Case("leak malloc size=16;", keep_alive=True, workers=2)
    with start(case, tmp_path) as server:
        (tmp_path / "worker.pid").write_bytes(b"\xef\xbb\xbf%d\r\n" % server.snapshot("pid").workers[0].pid)
        with busy(server, case):
            flags = ("--for", 4, "--json", "w.json", "--html", "w.html")
            done = support.command("proberlib", "watch", "worker.pid", *flags, cwd=tmp_path)
        report, page = json.loads((tmp_path / "w.json").read_text()), (tmp_path / "w.html").read_text()
        assert (done.returncode, report["verdict"], report["watch"]["master"]) == (1, "leak", server.pid), done
        [finding] = report["findings"]
        assert (finding["gauge"], finding["per_op"]) == ("heap_chunks", pytest.approx(1, rel=0.3))
        assert finding["per_second"] > 0
        assert "up to 448 blocks" in done.stdout
        assert "proberlib watch: leak" in page
        assert "secret-" not in done.stdout + page
        hunted = support.command(*shlex.split(report["watch"]["hunt"]), "--op", "get", "--path", "/", cwd=tmp_path)
    assert re.search(r"leaky_lose_block +memory.c:\d+", hunted.stdout), hunted


def test_a_hang_is_judged_between_looks_however_long_a_reading_takes():
    followed = Followed(os.getpid(), "worker", "inventory")
    for seconds, clock, hangs in (0, 1, 0), (60, 2, 0), (64, 2, 0), (65, 2, 1):
        followed.add(Look({}, clock=clock), seconds, 0)
        assert len(list(followed.incidents())) == hangs


def test_contents_are_shown_on_request(tmp_path):
    case = Case("leak malloc;")
    with start(case, tmp_path) as server, busy(server, case):
        assert 'the blocks hold: "secret-' in found(convicted(server, "heap_chunks", show_contents=True))["heap_chunks"]


def test_it_only_reads(tmp_path):
    """A signal, a stop or a request would wake a process, and a write would show in its memory."""

    def checksums(pid):
        with closing(Memory(pid)) as memory:
            own = [one for one in memory.mappings if one.permissions in ("rw-p", "r-xp")]
            return [zlib.crc32(memory.read(one.start, one.end - one.start)) for one in own]

    def marks(pids):
        return [(procfs.status(pid).switches, checksums(pid)) for pid in pids]

    with start(Case(support.OK, workers=2), tmp_path) as server:
        pids = [process.pid for process in server.snapshot("pid").processes]
        before = marks(pids)
        done = support.command("proberlib", "watch", server.pid, "--for", 1)
        assert marks(pids) == before
        server.get()
        assert marks(pids) != before
    assert (done.returncode, "0 requests are too few" in done.stdout) == (2, True)


def test_under_another_allocator_resident_memory_stands_in(tmp_path):
    case, env = Case("leak malloc size=1024;", keep_alive=True), {"LD_PRELOAD": f"{support.LIBRARIES}/libjemalloc.so.2"}
    with start(case, tmp_path, env=env) as server, busy(server, case):
        report = convicted(server)
    assert list(found(report)) == ["anon_kb"]
    assert "resident anonymous memory (anon_kb) is watched instead" in report.not_measured["heap_chunks"]


@pytest.mark.parametrize(("code", "gauges"), [("T[#T + 1] = {}", ["lua_bytes"]), ("local t = {}", [])])
def test_lua_is_judged_by_what_is_live(tmp_path, code, gauges):
    http = f"{support.LUA['http']} init_by_lua_block {{ T = {{}} }}"
    case = Case(f"content_by_lua_block {{ for _ = 1, 20 do {code} end }}", http)
    with start(case, tmp_path, load=support.LUA["load"], env=support.LUA["env"]) as server, repeating(server.get):
        report = watched(server, 4, every=0.05)
    assert list(found(report)) == gauges, states(report)
    assert states(report)["lua_bytes"] != "unknown"


def test_a_crash_is_reported_and_a_reload_is_none(tmp_path):
    with start(Case("leak crash every=100;"), tmp_path) as server:
        with repeating(server.reload):
            report = watched(server, 1)
        assert (report.findings, report.run.watched.reloads > 1, report.verdict) == ([], True, "inconclusive")
        with repeating(server.get):
            report = watched(server, 1)
    assert re.fullmatch(r"at least \d+ workers? died of SIGSEGV", found(report)["crashes"])
    assert report.outcome == "crash"


def test_workers_that_die_all_the_time_do_not_end_the_watch(tmp_path):
    case = Case("leak crash every=50;", workers=2)
    with start(case, tmp_path) as server, busy(server, case):
        assert {watched(server, 0.3).outcome for _ in range(5)} == {"crash"}


@pytest.mark.parametrize(
    ("kind", "evidence"), [("slab size=2000", 'zone "z" is full'), ("connection", "connections_used of process")]
)
def test_what_has_run_out_is_not_flat(tmp_path, kind, evidence):
    with start(Case(f"leak {kind};", "leaky_zone z 64k;"), tmp_path) as server:
        for _ in range(1030):
            server.get()
        with repeating(server.get):
            assert evidence in found(watched(server))["exhaustion"]


def test_a_worker_that_hangs(tmp_path):
    with start(Case("leak spin;", workers=2), tmp_path) as server, server.connect() as client:
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        report = watched(server, 5.6)
        os.kill(int(re.search(r"worker (\d+)", found(report)["hangs"])[1]), signal.SIGKILL)
    assert (report.outcome, len(report.findings)) == ("hang", 1)


def test_an_earlier_worker_does_not_vouch_for_one_that_has_just_started(tmp_path):
    with start(HEALTHY["keepalive"], tmp_path) as server, busy(server, HEALTHY["keepalive"]):
        watch, tables = Watch(server.pid, (), show_contents=False), itertools.count()

        def reload_then_stop(_):
            if (number := next(tables)) == 8:
                server.reload()
            elif number == 10:
                raise KeyboardInterrupt

        report = decide(watch.run(None, 0.02, reload_then_stop), Policy())
    assert (report.verdict, "too near the end" in report.doubts[0]) == ("inconclusive", True)


def test_a_leak_in_the_master_at_each_reload(tmp_path):
    with start(Case(support.OK, "leak_on_reload file path=/etc/passwd;"), tmp_path) as server, repeating(server.reload):
        report = convicted(server)
    assert [(finding.process, finding.gauge) for finding in report.findings] == [("master", "fds")]
    assert report.run.watched.hunt.endswith("--op reload")


def test_an_old_worker_that_never_leaves(tmp_path):
    with start(Case(support.OK, "leaky_linger;"), tmp_path) as server:
        server.reload(drain=False)
        assert wait_until(lambda: any(one.role == "retiring" for one in server.snapshot("pid").processes), 10)
        assert "timer with handler leaky_" in found(watched(server, 5.5))["retiring_workers"]


def test_an_old_worker_may_wait_for_its_client(tmp_path):
    with start(Case("leak none delay=60000;"), tmp_path) as server, server.connect() as client:
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert wait_until(lambda: server.snapshot("timers")["timers"] == 1, 10)
        server.reload(drain=False)
        report = watched(server, 0.5)
    assert (report.findings, "still waits for 1 open connection;" in report.run.remarks[0]) == ([], True)


def test_on_a_terminal_there_is_a_table_and_ctrl_c_still_writes_the_report(tmp_path):
    screen, terminal = os.openpty()
    os.set_blocking(screen, False)
    shown = bytearray()

    def shows_the_table():
        with suppress(BlockingIOError):
            shown.extend(os.read(screen, 1 << 16))
        return b"worker heap_chunks" in shown

    with start(HEALTHY["static"], tmp_path) as server:
        command = ["env", "--default-signal=INT", "TERM=xterm", support.SCRIPTS / "proberlib", "watch", str(server.pid)]
        with subprocess.Popen([*command, "--json", tmp_path / "w.json"], stdout=terminal, stderr=terminal) as running:
            try:
                assert wait_until(shows_the_table, 30)
            finally:
                running.send_signal(signal.SIGINT)
            assert wait_until(lambda: shows_the_table() and running.poll() is not None, 30)
    os.close(screen), os.close(terminal)
    assert (running.returncode, json.loads((tmp_path / "w.json").read_text())["verdict"]) == (2, "inconclusive")


def test_the_end_of_the_server_ends_the_watch(tmp_path):
    with start(HEALTHY["static"], tmp_path) as server:
        pid = server.pid
        (stopper := threading.Timer(0.5, server.stop)).start()
        report = proberlib.watch(pid, 100, check=False)
        stopper.join()
    assert (report.verdict, "the master exited" in report.doubts[0]) == ("inconclusive", True)


@needs_root
def test_missing_permissions_give_the_cure(tmp_path):
    with start(HEALTHY["static"], tmp_path, main="user nobody nogroup;") as server:
        without = (shutil.which("setpriv"), "--bounding-set=-sys_ptrace", support.SCRIPTS / "proberlib")
        done = support.command(*without, "watch", server.pid, "--for", 0.5)
    assert (done.returncode, "root needs CAP_SYS_PTRACE" in " ".join(done.stdout.split())) == (2, True), done


def test_a_server_in_a_container_is_read_from_the_host(tmp_path):
    """It has its own pids, and its binary and module lie in a folder that only it can see."""
    support.skip_if_modules_cannot_load(support.LEAKY)
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount"]
    if support.command("/usr/bin/env", *container, "true").returncode:
        pytest.skip("no namespaces here")
    (inside := tmp_path / "inside").mkdir()
    temporary = " ".join(f"{name}_temp_path tmp;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(
        f"load_module {inside}/{support.LEAKY.name}; user root; daemon off; pid pid; events {{}} http {{ {temporary}"
        f" access_log off; server {{ listen unix:{tmp_path}/s; location / {{ leak timer; }} }} }}"
    )
    script = (
        f'mount -t tmpfs none {inside} && cp "$@" {inside} && exec {inside}/nginx -e log -p {tmp_path} -c nginx.conf'
    )
    with subprocess.Popen([*container, "sh", "-c", script, "-", support.NGINX, support.LEAKY]) as outer:
        try:
            [master] = wait_until(lambda: procfs.children(outer.pid), 10)
            assert wait_until(lambda: (tmp_path / "s").exists() and procfs.children(master), 10)
            assert (procfs.own_pid(master), list(inside.iterdir())) == (1, [])
            with repeating(lambda: ask_at(tmp_path / "s")):
                report = convicted(SimpleNamespace(pid=master))
        finally:
            outer.kill()
    assert "leaky_forgotten_timer" in found(report)["timers"]
    assert report.not_measured == {}


def ask_at(path):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(5)
        client.connect(str(path))
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        client.recv(100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.pid"], "must be a whole number or a pid file"),
        (["/dev/null"], "holds no pid"),
        ([os.getpid], "is not an nginx"),
        ([os.getpid, "--for", "soon"], "is not a time"),
        ([os.getpid, "--ignore", "heap"], "a watch has no gauge heap"),
    ],
)
def test_bad_input(arguments, message):
    done = support.command("proberlib", "watch", *(word() if callable(word) else word for word in arguments))
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True), done
