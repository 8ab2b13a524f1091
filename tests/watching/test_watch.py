"""`proberlib watch` on real servers, which run without our tunables. No test here depends on the machine's speed."""

import argparse
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
import zlib
from contextlib import closing, nullcontext, suppress
from types import SimpleNamespace

import pytest

from proberlib.cli import watch as command
from proberlib.probe import procfs, tls_sessions
from proberlib.probe.memory import Memory
from proberlib.waiting import wait_until
from proberlib.watching import watch
from proberlib.watching.readings import ProcessReader
from tests import support
from tests.watching.cases import DEADLINE, HEALTHY, Case, InSteps, busy, found, repeating, start, states, watch_until

needs_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv")


def has_read_enough(report):
    """Whatever the verdict is."""
    trends = states(report)
    return "heap_chunks" in trends and "unknown" not in trends.values() and not report.not_measured


@pytest.mark.parametrize("name", support.weekly_except(HEALTHY, "keepalive", "cache-that-fills"))
def test_a_busy_healthy_server_raises_no_alarm(tmp_path, tls, name):
    with start(HEALTHY[name], tmp_path, tls) as server, busy(server, HEALTHY[name]):
        report = watch_until(server, lambda so_far: so_far.run.observations[0].ops > 100 and has_read_enough(so_far))
    assert (report.findings, report.not_measured) == ([], {})
    assert has_read_enough(report), states(report)


@pytest.mark.parametrize(
    ("kind", "times", "gauge", "evidence"),
    [
        ("malloc size=16", 20, "heap_chunks", r"(?m)^\d+ blocks of 32 bytes$"),
        support.weekly(
            "file path=/etc/passwd every=4", 1, "fds", r"(?s)descriptors: /etc/passwd\n.*it reaches its limit of"
        ),
        support.weekly("timer", 1, "timers", "timers with handler leaky_forgotten_timer"),
        support.weekly("slab", 5, "shm_bytes", r'slots of 32 bytes in zone "z"\n.* its limit of 67108864 in \d+ '),
        support.weekly("pool size=200", 5, "pool_bytes", "which outlives requests"),
        support.weekly("cycle", 1, "cycle_used", "bytes of the cycle pool"),
    ],
)
def test_a_leak_under_load_is_named(tmp_path, kind, times, gauge, evidence):
    """`ab` keeps the worker busy. The requests that leak come too slowly to use anything up before the deadline."""

    def is_named(report):
        return list(found(report)) == [gauge] and re.search(evidence, found(report)[gauge])

    case = Case(f"leak {kind};" * times, "leaky_zone z 64m;", keep_alive=True)
    server = start(case, tmp_path, main="worker_rlimit_nofile 16000;")
    with server, busy(server, case, path="/origin"), repeating(server.get):
        report = watch_until(server, is_named)
    assert report.verdict == "leak", states(report)
    assert is_named(report), found(report)


def test_one_costly_review_does_not_put_off_the_next(tmp_path, monkeypatch):
    """The second review seems to take an hour of CPU."""
    reviews, clock, decide = [], time.thread_time, watch.decide

    def counted(*arguments):
        reviews.append(decide(*arguments))
        return reviews[-1]

    monkeypatch.setattr(watch, "decide", counted)
    monkeypatch.setattr(time, "thread_time", lambda: clock() + 3600 * (len(reviews) >= 2))
    with start(HEALTHY["static"], tmp_path) as server:
        watch_until(server, lambda _: len(reviews) == 4)
    assert len(reviews) == 5, "four reviews, and the final report"


def test_forgotten_requests_are_told_from_clients_and_the_slots_are_counted_down(tmp_path):
    def ask_and_leave():
        with server.connect() as client:
            client.sendall(b"GET /stuck HTTP/1.1\r\nHost: a\r\n\r\n")
            client.recv(100)

    with start(Case("leak request;"), tmp_path) as server:
        report = InSteps(server).take(32, ask_and_leave, 4).report()
    assert re.search(r'"GET /stuck HTTP/1.1"\n.* limit of 1024 in', found(report)["connections_used"])


def test_more_and_more_clients_are_no_leak(tmp_path):
    clients = []

    def stay_connected():
        clients.append(client := server.connect())
        client.sendall(b"GET /origin HTTP/1.1\r\nHost: a\r\n\r\n")
        client.recv(1000)

    with start(Case(support.OK, "keepalive_timeout 1h;"), tmp_path) as server:
        report = InSteps(server).take(32, stay_connected, 4).report()
        for client in clients:
            client.close()
    assert (report.verdict, states(report)["fds"]) == ("inconclusive", "with load")


def test_the_command_its_reports_and_the_hunt_that_it_suggests(tmp_path, monkeypatch, capsys):
    def has_the_rate(report):
        return [one.per_op for one in report.findings] == [pytest.approx(10, rel=0.3)]

    # In the place of the terminal's table, which is also given each report so far.
    monkeypatch.setattr(command, "live_table", lambda: nullcontext(has_the_rate))
    monkeypatch.chdir(tmp_path)
    command.add_arguments(parser := argparse.ArgumentParser())
    flags = ["--for", str(DEADLINE), "--every", "0.02", "--json", "w.json", "--html", "w.html"]
    with start(Case("leak malloc size=16;" * 10, workers=2), tmp_path) as server:
        (tmp_path / "worker.pid").write_bytes(b"\xef\xbb\xbf%d\r\n" % server.snapshot("pid").workers[0].pid)
        with repeating(server.get):
            status, text = command.run(parser.parse_args(["worker.pid", *flags])), capsys.readouterr().out
        report, page = json.loads((tmp_path / "w.json").read_text()), (tmp_path / "w.html").read_text()
        assert (status, report["verdict"], report["watch"]["master"]) == (1, "leak", server.pid), text
        [finding] = report["findings"]
        assert (finding["gauge"], finding["per_op"]) == ("heap_chunks", pytest.approx(10, rel=0.3))
        assert finding["per_second"] > 0
        assert re.search("up to (448|1024) blocks", text)
        assert "proberlib watch: leak" in page
        assert "secret-" not in text + page
        hunted = support.command(*shlex.split(report["watch"]["hunt"]), "--op", "get", "--path", "/", cwd=tmp_path)
    assert re.search(r"leaky_lose_block +memory.c:\d+", hunted.stdout), hunted


def test_contents_are_shown_on_request(tmp_path):
    with start(Case("leak malloc;" * 20), tmp_path) as server:
        report = InSteps(server, show_contents=True).take(32, server.get, 3).report()
    assert 'the blocks hold: "secret-' in found(report)["heap_chunks"]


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
        report = watch_until(server, has_read_enough)
        assert marks(pids) == before
        server.get()
        assert marks(pids) != before
    assert (report.verdict, "0 requests are too few" in report.doubts[0]) == ("inconclusive", True)


def test_a_crash_is_reported_and_a_reload_is_none(tmp_path):
    def get():
        with suppress(OSError):
            server.get()

    with start(Case("leak crash;"), tmp_path) as server:
        report = InSteps(server).take(5, server.reload).report()
        assert (report.findings, report.run.watched.reloads, report.verdict) == ([], 5, "inconclusive")
        with repeating(get):
            report = watch_until(server, found)
    assert re.fullmatch(r"at least \d+ workers? died of SIGSEGV", found(report)["crashes"])
    assert report.outcome == "crash"


def test_workers_that_die_all_the_time_do_not_end_the_watch(tmp_path):
    def has_seen_many(report):
        return int(re.search(r"\d+", found(report).get("crashes", "0"))[0]) >= 10

    case = Case("leak crash every=50;", workers=2)
    with start(case, tmp_path) as server, busy(server, case):
        report = watch_until(server, has_seen_many)
    assert (report.outcome, has_seen_many(report)) == ("crash", True)


def test_a_worker_that_dies_within_a_reading_is_only_gone(tmp_path, monkeypatch):
    def killing_first(memory):
        path, _ = memory.executable
        os.kill(memory.pid, signal.SIGKILL)
        assert wait_until(lambda: not os.path.exists(path), DEADLINE)
        os.stat(path)

    with start(HEALTHY["static"], tmp_path) as server:
        monkeypatch.setattr(tls_sessions, "find", killing_first)
        reader = ProcessReader(server.snapshot("pid").workers[0].pid, is_master=False)
        with pytest.raises(procfs.Gone):
            reader.look(["heap_chunks"], "numbers")


@pytest.mark.parametrize(
    ("kind", "evidence"), [("slab size=2000", 'zone "z" is full'), ("connection", "connections_used of process")]
)
def test_what_has_run_out_is_not_flat(tmp_path, kind, evidence):
    with start(Case(f"leak {kind};", "leaky_zone z 64k;"), tmp_path) as server:
        for _ in range(1030):
            server.get()
        assert evidence in found(InSteps(server).take(10, server.get).report())["exhaustion"]


def test_a_worker_that_hangs(tmp_path):
    with start(Case("leak spin;", workers=2), tmp_path) as server, server.connect() as client:
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        report = watch_until(server, found)
        os.kill(int(re.search(r"worker (\d+)", found(report)["hangs"])[1]), signal.SIGKILL)
    assert (report.outcome, len(report.findings)) == ("hang", 1)


def test_an_earlier_worker_does_not_vouch_for_one_that_has_just_started(tmp_path):
    with start(HEALTHY["keepalive"], tmp_path) as server:
        watch = InSteps(server, ["heap_chunks"]).take(32, server.get, 5)
        assert watch.report().verdict == "clean"
        server.reload()
        report = watch.take(8, server.get).report()
    assert (report.verdict, "too near the end" in report.doubts[0]) == ("inconclusive", True)


def test_what_a_reload_has_ended_does_not_spoil_the_verdict_for_good(tmp_path):
    with start(Case("leak file;", "leaky_zone old 64k;"), tmp_path) as server:
        watch = InSteps(server, ["heap_chunks"]).take(26, server.get)
        assert list(found(watch.report())) == ["fds"]
        conf = server.prefix / "conf" / "nginx.conf"
        conf.write_text(conf.read_text().replace("leaky_zone old", "leaky_zone new").replace("leak file", "leak none"))
        server.reload()
        assert list(found(watch.take(30, server.get).report())) == ["fds"]
        report = watch.take(60, server.get).report()
    assert (report.verdict, [name for name in states(report) if "zones" in name]) == ("clean", ["zones.new"])


def test_a_leak_in_the_master_at_each_reload(tmp_path):
    with start(Case(support.OK, "leak_on_reload file path=/etc/passwd;"), tmp_path) as server:
        watch = InSteps(server)
        for _ in range(8):
            server.reload()
            watch.take(2)
        report = watch.report()
    assert [(finding.process, finding.gauge) for finding in report.findings] == [("master", "fds")]
    assert "/etc/passwd" in found(report)["fds"]
    assert report.run.watched.hunt.endswith("--op reload")


def test_on_a_terminal_there_is_a_table_and_ctrl_c_still_writes_the_report(tmp_path):
    screen, terminal = os.openpty()
    os.set_blocking(screen, False)
    shown = bytearray()

    def shows_the_table():
        with suppress(BlockingIOError):
            shown.extend(os.read(screen, 1 << 16))
        return b"worker heap_chunks" in shown

    with start(HEALTHY["static"], tmp_path) as server:
        argv = ["env", "--default-signal=INT", "TERM=xterm", support.SCRIPTS / "proberlib", "watch", str(server.pid)]
        with subprocess.Popen([*argv, "--json", tmp_path / "w.json"], stdout=terminal, stderr=terminal) as running:
            try:
                assert wait_until(shows_the_table, DEADLINE)
            finally:
                running.send_signal(signal.SIGINT)
            assert wait_until(lambda: shows_the_table() and running.poll() is not None, DEADLINE)
    os.close(screen), os.close(terminal)
    assert (running.returncode, json.loads((tmp_path / "w.json").read_text())["verdict"]) == (2, "inconclusive")


def test_the_end_of_the_server_ends_the_watch(tmp_path):
    with start(HEALTHY["static"], tmp_path) as server:
        reviews = itertools.count()

        def stop_the_server(_):
            if next(reviews) == 1:
                server.stop()

        report = watch_until(server, stop_the_server)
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
            [master] = wait_until(lambda: procfs.children(outer.pid), DEADLINE)
            assert wait_until(lambda: (tmp_path / "s").exists() and procfs.children(master), DEADLINE)
            ask_at(tmp_path / "s")
            assert (procfs.own_pid(master), list(inside.iterdir())) == (1, [])
            report = InSteps(SimpleNamespace(pid=master)).take(32, lambda: ask_at(tmp_path / "s"), 4).report()
        finally:
            outer.kill()
    assert "leaky_forgotten_timer" in found(report)["timers"]
    assert report.not_measured == {}


def ask_at(path):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(DEADLINE)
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
