"""`proberlib memory` on real servers."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import ExitStack, contextmanager

import pytest

import proberlib
from proberlib.accounting import account, scan
from proberlib.probe import procfs
from proberlib.probe.memory import Memory
from proberlib.waiting import wait_until
from tests import support, warm
from tests.accounting.hoards import (
    HOARDS,
    MODULE,
    account_of,
    ask_own,
    hoarder,
    part_named,
    start,
    worker_of,
    write_own_conf,
)

MIB = 1 << 20
LUA = {"load": support.LUA["load"], "env": support.LUA["env"]}


@pytest.fixture(scope="module")
def hoarding(tmp_path_factory):
    """One server with every hoard. Decoys lead into hoards: a timer in the same tree, and two stale pointers."""
    requests = [*HOARDS, "own-timer", "name", "mapping?size=8388608", "free?count=8000&size=1000"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROBER_NGINX", str(support.NGINX))
        server = start(tmp_path_factory.mktemp("hoarding"), *requests, http="limit_conn_zone $uri zone=z:1m;")
    with server:
        assert wait_until(lambda: procfs.are_at_rest([worker_of(server)]), 60)
        yield server


def assert_every_hoard_is_named(process):
    for kind, name, count, size in HOARDS.values():
        part = part_named(process, name)
        # A stale pointer may claim a block or two.
        assert (part.kind, part.count) == (kind, pytest.approx(count, abs=3)), part
        assert part.bytes == pytest.approx(count * size, rel=0.02, abs=3 * size), part
    assert part_named(process, f"mappings held by hoarder_mapping in {MODULE}").bytes == pytest.approx(8 * MIB, rel=0.1)
    assert part_named(process, "kept by malloc between live blocks").bytes > 7 * MIB


def test_each_hoard_is_named_and_all_adds_up_to_the_resident_size(hoarding):
    resident = sum(one.resident for one in procfs.residence(worker_of(hoarding)).values())
    process = account_of(worker_of(hoarding))
    assert_every_hoard_is_named(process)
    assert process.resident == pytest.approx(resident, abs=MIB // 2)
    assert (process.role, process.remarks) == ("worker", [])
    assert part_named(process, support.NGINX.name).kind == "code"
    assert [part.name for part in process.parts if part.kind == "zone"] == ['"z" with 96 bytes of 1 MiB in use']


def test_it_only_reads(hoarding):
    """A signal or a request would wake the worker, and a read of an unused page would map it."""
    worker = worker_of(hoarding)
    before = procfs.status(worker).switches, procfs.anonymous_kb(worker), procfs.status_field(worker, "VmPTE")
    account_of(worker, show_contents=True)
    assert (procfs.status(worker).switches, procfs.anonymous_kb(worker), procfs.status_field(worker, "VmPTE")) == before


def test_the_command_and_its_files(hoarding, tmp_path):
    (tmp_path / "pid").write_bytes(b"\xef\xbb\xbf%d\r\n" % hoarding.pid)
    for _ in range(2):
        done = support.command("proberlib", "memory", "pid", "--json", "m.json", "--html", "m.html", cwd=tmp_path)
        assert (done.returncode, done.stderr) == (0, "")
    stored, page = (tmp_path / "m.json").read_text(), (tmp_path / "m.html").read_text()
    worker, master = json.loads(stored)["processes"]
    assert (worker["role"], master["role"], master["pid"]) == ("worker", "master", hoarding.pid)
    assert sum(part["bytes"] for part in worker["parts"]) == worker["resident"]
    assert done.stdout.startswith(f"worker {worker['pid']}: ")
    for text in done.stdout, stored, page:
        assert f"held by hoarder_list in {MODULE}" in text
        assert "secret-" not in text


@pytest.mark.parametrize("flag_first", [True, False])
def test_json_is_printed_if_no_file_is_named(hoarding, flag_first):
    words = [worker_of(hoarding), "--json"]
    done = support.command("proberlib", "memory", "--show-contents", *(words[::-1] if flag_first else words))
    [worker] = json.loads(done.stdout)["processes"]
    lost = [part for part in worker["parts"] if part["kind"] == "lost"]
    assert lost[0]["contents"][0].startswith('"secret-text')


def test_a_heap_with_too_many_pointers_is_told_by_size(hoarding, monkeypatch):
    monkeypatch.setattr(scan, "MOST_BYTES", 0)
    monkeypatch.setattr(scan, "MOST_SHARE", 0.001)
    process = account_of(worker_of(hoarding))
    assert (process.bytes_of("lost"), "too many pointers" in process.remarks[0]) == (0, True)
    assert part_named(process, "blocks of 208 bytes whose holders were not traced").count == pytest.approx(
        20000, abs=20
    )


@support.needs("gcore")
def test_a_core_file_gives_the_same_account(hoarding, tmp_path):
    worker = worker_of(hoarding)
    taken = support.command(shutil.which("gcore"), "-o", tmp_path / "core", worker)
    if taken.returncode:
        pytest.skip("gcore may not attach here")
    process = account_of(tmp_path / f"core.{worker}")
    assert_every_hoard_is_named(process)
    assert process.pid == worker


@pytest.mark.parametrize("size", [24, 100, 1000])
def test_freed_blocks_in_mallocs_caches_are_not_lost(tmp_path, size):
    with start(tmp_path, f"free?count=20000&size={size}") as server:
        assert wait_until(lambda: procfs.are_at_rest([worker_of(server)]), 60)
        process = account_of(worker_of(server))
    assert (process.bytes_of("lost"), process.bytes_of("free") >= 20000 * size) == (0, True), process.parts


def test_a_process_that_cannot_be_read_does_not_cost_the_others_their_accounts(hoarding, monkeypatch):
    def refusing(pid):
        if pid in refused:
            raise PermissionError
        return Memory(pid)

    monkeypatch.setattr(account, "Memory", refusing)
    refused = [hoarding.pid]
    worker, master = proberlib.memory(hoarding.pid).processes
    assert (worker.remarks, master.role, [part.name for part in master.parts]) == ([], "master", ["not read"])
    refused.append(worker.pid)
    with pytest.raises(proberlib.ProberError, match="refuses access"):
        proberlib.memory(hoarding.pid)


def test_a_heap_is_not_brought_back_from_swap_unasked(hoarding, monkeypatch):
    counted = procfs.residence
    monkeypatch.setattr(procfs, "residence", lambda pid: {**counted(pid), 0: procfs.Residence(0, 0, 100 * MIB)})
    process = account_of(worker_of(hoarding))
    assert (process.bytes_of("heap"), "pass --read-swap" in process.remarks[-1]) == (0, True)
    assert_every_hoard_is_named(account_of(worker_of(hoarding), read_swap=True))


def test_a_cache_manager_has_an_account_too(tmp_path):
    with start(tmp_path, "ready", http="proxy_cache_path cache keys_zone=pages:1m;") as server:

        def helpers():
            return [process for process in proberlib.memory(server.pid).processes if process.role == "helper"]

        assert wait_until(lambda: any(process.bytes_of("pool") and not process.remarks for process in helpers()), 60)


def test_pages_that_were_only_read_take_no_memory(tmp_path):
    with start(tmp_path, "untouched?size=67108864") as server:
        assert account_of(worker_of(server)).resident < 32 * MIB


@contextmanager
def traffic(server, *paths):
    done = threading.Event()

    def repeat(path):
        while not done.is_set():
            server.get(path)

    threads = [threading.Thread(target=repeat, args=[path]) for path in paths]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


@pytest.mark.weekly
def test_on_a_busy_worker_only_what_is_lost_is_called_so(tmp_path):
    requests = ["list?count=20000&size=200", "lose?count=200&size=16376"]
    with (
        start(tmp_path, *requests) as server,
        traffic(server, "/request?count=300&size=3000", "/request?count=50&size=9000", "/free?count=2000&size=90"),
    ):
        accounts = [account_of(worker_of(server)) for _ in range(5)]
    for process in accounts:
        assert part_named(process, f"held by hoarder_list in {MODULE}").count == pytest.approx(20000, rel=0.01)
        assert process.bytes_of("lost") == pytest.approx(200 * 16384, rel=0.1), process.parts


@pytest.mark.parametrize(
    ("library", "name"), [("libjemalloc.so.2", "jemalloc"), ("libtcmalloc_minimal.so.4", "tcmalloc")]
)
def test_under_another_allocator_the_rest_is_given(tmp_path, library, name):
    with start(tmp_path, "lose?count=1000&size=16376", env={"LD_PRELOAD": f"{support.LIBRARIES}/{library}"}) as server:
        process = account_of(worker_of(server))
    assert (process.parts[0].kind, name in process.parts[0].name, process.bytes_of("lost")) == ("other", True, 0)
    assert f"The heap belongs to {name}" in process.remarks[0]
    assert part_named(process, "connection slots and their events").bytes > 1024 * 300
    assert part_named(process, "the cycle pool").bytes > 16000


def test_an_old_worker_is_listed_with_its_clients(tmp_path):
    with (
        start(tmp_path, server="location /wait { proxy_pass http://127.0.0.1:@PORT@; }") as server,
        ExitStack() as held,
    ):
        old = worker_of(server)
        for _ in range(20):
            client = held.enter_context(server.connect())
            client.sendall(b"POST /wait?token=hush HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n")
        assert wait_until(lambda: account_of(old).bytes_of("pool") and requests_in(account_of(old)) == 20, 60)
        server.reload(drain=False)
        assert wait_until(lambda: procfs.role_by_title(old) == "retiring" and procfs.workers_of(server.pid), 60)
        by_role = {process.role: process for process in proberlib.memory(server.pid).processes}
    assert (set(by_role), by_role["retiring"].pid) == ({"master", "worker", "retiring"}, old)
    assert by_role["retiring"].kept_by[0].startswith("20 connections read by ")
    assert 'in request "POST /wait?... HTTP/1.1"' in by_role["retiring"].kept_by[0]
    assert part_named(by_role["retiring"], "the pools of open connections").count == 20


def requests_in(process):
    return sum(part.count for part in process.parts if part.unit == "request")


def test_lua_is_named_by_its_path_and_a_dict_by_its_prefixes(tmp_path):
    http = (
        support.LUA["http"]
        + """
        lua_shared_dict cache 8m;
        init_worker_by_lua_block {
            local app = { sessions = {} }
            package.loaded.app = app
            for i = 1, 30000 do app.sessions["token" .. i] = { ngx.md5(i) } end
            local ffi = require "ffi"
            ffi.cdef "void *malloc(size_t); void *memset(void *, int, size_t);"
            app.buffer = ffi.C.memset(ffi.C.malloc(4e6), 1, 4e6)
            for i = 1, 3000 do ngx.shared.cache:set("user:" .. ngx.md5(i), ("x"):rep(500)) end
            for i = 1, 1000 do ngx.shared.cache:set("rate/" .. i, 1) end
        }"""
    )
    with start(tmp_path, "ready", http=http, **LUA) as server:
        process, shown = (account_of(worker_of(server), show_contents=show) for show in (False, True))
    sessions = part_named(process, "package.loaded.app.sessions")
    assert (sessions.kind, sessions.count, sessions.bytes > 30000 * 150) == ("lua", 30000, True)
    assert part_named(process, "held by Lua objects").bytes == pytest.approx(4e6, rel=0.05)
    assert (process.bytes_of("lost") < 4096, [part for part in process.parts if part.contents]) == (True, [])
    [zone] = [part for part in shown.parts if part.kind == "zone"]
    assert zone.contents[0].startswith('3,000 keys that begin with "user:", with 1.7 MiB')
    assert zone.contents[1].startswith('1,000 keys that begin with "rate/"')


@pytest.mark.weekly
def test_showing_a_dicts_keys_does_not_map_the_dict_into_a_worker(tmp_path):
    fill = """for i = 1, 20000 do ngx.shared.cache:set("user:" .. i, ("x"):rep(500)) end"""
    http = f"{support.LUA['http']} lua_shared_dict cache 32m; init_by_lua_block {{ {fill} }}"
    with start(tmp_path, "ready", http=http, **LUA) as server:
        worker, master = proberlib.memory(server.pid, show_contents=True).processes
        assert account_of(worker.pid).bytes_of("zone") < 2 * MIB
    assert master.parts[0].contents[0].startswith('20,000 keys that begin with "user:"')


def test_a_server_in_a_container_is_read_from_the_host(tmp_path):
    """It has its own pids, and its binary and module lie in a folder that only it can see."""
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount"]
    if support.command("/usr/bin/env", *container, "true").returncode:
        pytest.skip("no namespaces here")
    (inside := tmp_path / "inside").mkdir()
    write_own_conf(tmp_path, inside / MODULE)
    script = (
        f'mount -t tmpfs none {inside} && cp "$@" {inside} && exec {inside}/nginx -e log -p {tmp_path} -c nginx.conf'
    )
    with subprocess.Popen([*container, "sh", "-c", script, "-", support.NGINX, hoarder()]) as outer:
        try:
            [master] = wait_until(lambda: procfs.children(outer.pid), 60)
            ask_own(tmp_path, master, "list?count=5000&size=1000")
            worker, _ = proberlib.memory(master).processes
        finally:
            outer.kill()
    assert worker.parts[0].name == f"held by hoarder_list in {MODULE}"


@pytest.mark.parametrize(
    ("path", "fate"),
    [support.weekly("/list", f"held by hoarder_list in {MODULE}"), ("/lose", "lost (nothing points to them)")],
)
def test_a_hunt_tells_lost_from_held(tmp_path, path, fate):
    flags = ["--load", hoarder(), "--location", "hoarder;", "--op", "get", "--path", path, "--ops", "300"]
    done = warm.proberlib("hunt", *flags, cwd=tmp_path)
    assert (done.returncode, f"the new blocks are {fate}\n" in done.stdout) == (1, True), done.stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x7fELF" + bytes(60), "is not a whole core file"),
        (b"\x28\xb5\x2f\xfd" + bytes(60), "is compressed; unpack it first"),
        (b"", "holds no pid"),
        (b"%d" % os.getpid(), "is not an nginx"),
        (None, "is not the core file of a 64-bit process"),
    ],
    ids=["cut", "packed", "empty", "other", "program"],
)
def test_bad_input(tmp_path, content, message):
    (tmp_path / "given").write_bytes(support.NGINX.read_bytes() if content is None else content)
    done = support.command("proberlib", "memory", "given", cwd=tmp_path)
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True), done


@pytest.mark.weekly
def test_the_fate_of_blocks_is_told_only_of_the_leak_that_took_them(tmp_path):
    flags = ["--load", support.LEAKY, "--location", "leak malloc size=64; leak cycle;"]
    done = warm.proberlib("hunt", *flags, "--op", "get", "--ops", "100", cwd=tmp_path)
    causes = done.stdout.split("leak in ")[1:]
    told = [cause for cause in causes if "the new blocks of 80 bytes are lost" in cause]
    assert (len(causes) > 1, ["leaky_lose_block" in cause for cause in told]) == (True, [True]), done.stdout
