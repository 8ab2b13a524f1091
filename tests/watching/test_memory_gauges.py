"""What a watch makes of Lua, of other allocators, and of caches that the conf bounds."""

import itertools
import re

import pytest

from proberlib.probe.allocators import tcache
from proberlib.watching import selection
from tests import support
from tests.accounting import hoards
from tests.watching.cases import Case, InSteps, found, start, start_lua, states

ALLOCATORS = {
    "jemalloc": {"LD_PRELOAD": f"{support.LIBRARIES}/libjemalloc.so.2"},
    "tcmalloc": {"LD_PRELOAD": f"{support.LIBRARIES}/libtcmalloc_minimal.so.4"},
}


@pytest.mark.parametrize(
    ("allocator", "ignore"), [("jemalloc", []), ("tcmalloc", []), ("tcmalloc", ["heap_chunks", "heap_bytes"])]
)
def test_under_another_allocator_resident_memory_stands_in(tmp_path, allocator, ignore):
    with start(Case("leak malloc size=4096;" * 10), tmp_path, env=ALLOCATORS[allocator]) as server:
        report = InSteps(server, ignore).take(32, server.get, 3).report()
    assert list(found(report)) == ["anon_kb"]
    assert "resident anonymous memory (anon_kb) is watched instead" in report.not_measured["heap_chunks"]


def test_a_healthy_server_under_tcmalloc_is_clean_and_is_told_what_that_leaves_out(tmp_path):
    with start(Case(support.OK), tmp_path, env=ALLOCATORS["tcmalloc"]) as server:
        report = InSteps(server).take(32, server.get, 10).report()
    assert (report.verdict, states(report)["anon_kb"]) == ("clean", "flat"), report.doubts
    assert "free memory that malloc already has" in report.run.remarks[-1]


def test_luas_garbage_is_no_leak_of_resident_memory(tmp_path):
    garbage = 'local text = ngx.var.request_id:rep(500) collectgarbage("stop")'
    with start_lua(tmp_path, garbage, env=ALLOCATORS["jemalloc"]) as server:
        before = server.snapshot("anon_kb")["anon_kb"]
        report = InSteps(server).take(32, server.get, 10).report()
        assert server.snapshot("anon_kb")["anon_kb"] > before + 4000
    assert found(report) == {}


@pytest.mark.parametrize(
    ("code", "gauges"), [("T[#T + 1] = ngx.md5(#T)", ["lua_bytes"]), ("local t = {ngx.md5(i)}", [])]
)
def test_lua_is_judged_by_what_is_live_and_a_small_steady_leak_is_one(tmp_path, code, gauges):
    with start_lua(tmp_path, f"for i = 1, 20 do {code} end") as server:
        report = InSteps(server).take(32, server.get, 3).report()
    assert list(found(report)) == gauges, states(report)
    assert states(report)["lua_bytes"] != "unknown"


@pytest.mark.parametrize(("path", "fate"), [("/list", "held by hoarder_list"), ("/lose", "lost")])
def test_new_blocks_are_told_to_be_held_or_lost(tmp_path, path, fate):
    with hoards.start(tmp_path) as server:
        report = InSteps(server).take(32, lambda: server.get(f"{path}?count=100&size=200")).report()
    assert re.search(rf"blocks of 208 bytes\n.*{fate}", found(report)["heap_chunks"])


def watch_a_file_cache(folder, leak=""):
    """Each step asks for 40 new names, of which half are files. The cache never gets full."""
    for number in range(0, 1280, 2):
        (folder / f"f{number}").touch()
    numbers = itertools.count()

    def ask():
        server.get(f"/f{next(numbers)}")
        if leak:
            server.get("/leak")

    http = "open_file_cache max=5000 inactive=1h; open_file_cache_errors on; log_not_found off;"
    case = Case(f"root {folder}; location = /leak {{ leak {leak or 'none'}; }}", http)
    with start(case, folder, main="user root; worker_rlimit_nofile 4000;") as server:
        report = InSteps(server).take(32, ask, 40).report()
        assert server.snapshot("fds")["fds"] > 640
    return report


def test_a_cache_of_open_files_that_is_filling_is_no_leak(tmp_path):
    report = watch_a_file_cache(tmp_path)
    assert report.verdict == "clean", (found(report), report.doubts)
    assert "what open_file_cache holds, which is 1280 entries of at most 5000" in report.run.remarks[0]


@pytest.mark.weekly
@pytest.mark.parametrize(
    ("leak", "gauge", "evidence"),
    [
        ("file path=/etc/passwd every=40", "fds", r"\d+ descriptors: /etc/passwd\nat this rate .* limit of 4000 .*"),
        ("malloc size=300", "heap_chunks", r"(?s)\d+ blocks of 320 bytes(?!.*blocks of 160 bytes).*"),
    ],
)
def test_a_leak_beside_that_cache_is_named_alone(tmp_path, leak, gauge, evidence):
    report = watch_a_file_cache(tmp_path, leak)
    assert list(found(report)) == [gauge]
    assert re.fullmatch(evidence, found(report)[gauge])


@pytest.mark.weekly
@pytest.mark.parametrize(
    ("earlier_clients", "trend", "verdict"), [(0, "filling", "inconclusive"), (32, "growing", "leak")]
)
def test_the_builtin_cache_of_tls_sessions_explains_growth_while_it_fills(
    tmp_path, tls, earlier_clients, trend, verdict
):
    # The planted blocks stand for a client's certificate, so that a few sessions are enough to pass the margin.
    case = Case("leak malloc size=16; " * 80, "ssl_session_cache builtin:32; ssl_session_tickets off;", tls=True)
    with start(case, tmp_path, tls) as server:
        for _ in range(earlier_clients):
            server.get()
        report = InSteps(server).take(28, server.get).report()
    assert (states(report)["heap_chunks"], report.verdict) == (trend, verdict)


@pytest.mark.parametrize(
    ("banner", "tunables", "of_each_size"),
    [
        (b"\0GNU C Library (GNU libc) stable release version 2.17, by Roland McGrath et al.\n", "", 7),
        (b"\0GNU C Library (Ubuntu GLIBC 2.42-0ubuntu3.1) stable release version 2.42.\n", "", 7),
        (b"\0GNU C Library (GNU libc) stable release version 2.43.\n", "", 16),
        (b"\0GNU C Library (GNU libc) development release version 2.44.9000.\n", "", 16),
        (b"", "", 16),
        (b"GNU C Library (GNU libc) stable release version 2.36.", "a=1:glibc.malloc.tcache_count=100", 100),
    ],
)
def test_how_much_malloc_may_cache(banner, tunables, of_each_size):
    assert tcache.most_cached_by(banner, tunables) == (64 * of_each_size, 34304 * of_each_size)


def test_the_margin_is_that_of_the_watched_process(tmp_path):
    with start(Case(support.OK), tmp_path, env={"GLIBC_TUNABLES": "glibc.malloc.tcache_count=50"}) as server:
        margins = selection.select(server.pid, ()).margins
    assert (margins["heap_chunks"].slack, margins["heap_bytes"].slack) == (3200, 1715200)
