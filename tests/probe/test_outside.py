"""The outside reader, against numbers that the leaky module computes inside the worker with nginx's own structs."""

import os
import signal

import pytest

import proberlib
from proberlib.probe import document, gauges, procfs
from proberlib.probe.gauges import UnavailableKind
from proberlib.waiting import wait_until
from tests import support

# The probe's own connection is open while the module counts.
SEEN_FROM_INSIDE = {"fds": 1, "fds_by_kind.socket": 1, "connections.free": -1}
EVERY_LEAK = (
    "leak file; leak socket; leak eventfd; leak timer; leak cleanup; leak cycle size=700; leak large; "
    "leak connection; leak slab size=8; leak slab size=100; leak slab size=5000;"
)


def assert_both_sources_agree(server):
    inside = document.parse(server.get("/__probe").body)
    outside = server.snapshot().workers[0]
    compared = [gauge.path for gauge in gauges.CLASSIC if gauge.path in inside.values and gauge.section != "smaps"]
    assert len(compared) >= 19
    expected = {path: inside.values[path] - SEEN_FROM_INSIDE[path] for path in SEEN_FROM_INSIDE}
    assert {path: outside.get(path) for path in compared} == {path: inside.values[path] for path in compared} | expected


@pytest.mark.parametrize("http", ["", "leaky_zone first 1m; leaky_zone second 64k;"], ids=["no-zone", "zones"])
def test_it_equals_the_workers_own_numbers_at_rest_after_leaks_and_after_reloads(serve, http):
    server = serve(EVERY_LEAK if http else EVERY_LEAK.partition("leak slab")[0], probe=True, http=http)
    assert_both_sources_agree(server)
    for _ in range(50):
        assert server.get().status == 200
    assert_both_sources_agree(server)
    assert server.snapshot("cycle_blocks")["cycle_blocks"] > 5
    server.reload()
    assert_both_sources_agree(server)


def test_the_document_from_outside_has_the_modules_keys_in_their_order(serve):
    server = serve(probe=True, http="leaky_zone z 1m;")
    rendered = document.render(server.snapshot().workers[0])
    assert list(document.parse(rendered.encode()).values) == list(document.parse(server.get("/__probe").body).values)
    assert " " not in rendered


@pytest.mark.parametrize(
    ("leak", "moves"),
    [
        ("none", {}),
        ("file", {"fds": 1, "fds_by_kind.file": 1}),
        ("socket", {"fds": 1, "fds_by_kind.socket": 1}),
        ("eventfd", {"fds": 1, "fds_by_kind.anon": 1}),
        ("timer", {"timers": 1}),
        ("cycle size=1", {"pool.cycle_used": 1}),
        ("malloc size=16", {"heap_chunks": 1}),
        ("malloc size=200k", {"heap_chunks": 1, "arena_kb": 4}),
        ("mmap", {"mapped_kb": 4}),
        ("slab size=8", {"shm_bytes": 8, "zone.slab_used": 1, "zone.slab_reqs": 1}),
        ("slab size=32", {"shm_bytes": 32, "zone.slab_used": 1, "zone.slab_reqs": 1}),
        ("slab size=64", {"shm_bytes": 64, "zone.slab_used": 1, "zone.slab_reqs": 1}),
        ("slab size=5000", {"shm_bytes": 8192, "zone.slab_reqs": 1}),
        ("memalign", {"heap_chunks": 1}),
        ("pool", {"pool_bytes": 16}),
        ("mapped_file path=/etc/passwd", {"mapped_other_kb": 4}),
        ("reserve", {"mapped_other_kb": 4}),
        ("temp_file", {"temp_files": 1}),
        ("mapped_arena size=4k", {"arena_kb": 4}),
        ("mapped_arena size=4k from=end", {"arena_kb": 4}),
        ("arena size=4k", {"arena_kb": 4}),
        ("arena size=4k from=end", {"arena_kb": 4}),
        ("arena size=4k from=both", {"arena_kb": 4}),
        ("connection", {"connections_used": 1, "connections.free": -1}),
    ],
)
def test_each_leak_moves_its_own_gauges_by_exactly_its_size(serve, leak, moves):
    server = serve(f"leak {leak};", http="leaky_zone z 8m;")
    server.get()
    before = server.snapshot()
    # Enough to fill more than one slab page of 32-byte slots.
    for _ in range(200):
        server.get()
    after = server.snapshot()

    inexact = ("smaps.pss", "smaps.private_dirty", "heap_bytes", "zone.slab_pages_free", "anon_kb", "rough_heap_bytes")
    paths = [g.path for g in gauges.ALL if type(before[g.path]) is int and g.path not in inexact]
    changes = {path: proberlib.delta(before, after, path) for path in paths}
    assert changes.pop("rough_heap_chunks") == changes["heap_chunks"]
    # A pool that fills up takes its next block from the heap.
    changes["heap_chunks"] -= changes.pop("pool.cycle_blocks")
    assert {path: change / 200 for path, change in changes.items() if change} == moves


def test_heap_bytes_follows_mallocs_own_count(serve):
    server = serve("leak malloc size=1000;", probe=True)

    def both():
        head = server.get("/__probe?mallinfo").head.decode()
        return int(head.partition("X-Heap-In-Use: ")[2].split()[0]), server.snapshot("heap_bytes")["heap_bytes"]

    server.get()
    inside, outside = both()
    for _ in range(100):
        server.get()
    inside_now, outside_now = both()
    assert outside_now - outside >= 100 * 1008
    # The request that asks holds a few blocks itself, each of which may be 16 bytes over.
    assert inside_now - inside == pytest.approx(outside_now - outside, abs=8 * 16)


def test_every_process_is_read_and_only_workers_are_summed(serve):
    server = serve(workers=3, http="proxy_cache_path cache keys_zone=cache:1m; limit_conn_zone $uri zone=two:64k;")
    snapshot = server.snapshot()
    assert sorted(process.role for process in snapshot.processes) == ["helper"] * 2 + ["master"] + ["worker"] * 3
    assert snapshot.master.pid == server.pid
    assert snapshot["fds"] == sum(len(os.listdir(f"/proc/{worker.pid}/fd")) for worker in snapshot.workers)
    assert (snapshot["zone.name"], snapshot["zone.size"], snapshot["zones.two.size"]) == ("cache", 1 << 20, 64 << 10)


def test_an_old_worker_with_a_client_is_retiring_and_left_out(serve):
    server = serve()
    with server.connect() as client:
        client.sendall(b"GET")
        wait_until(lambda: server.snapshot("timers")["timers"], 5)
        server.reload(drain=False)
        snapshot = server.snapshot("config_generation", "timers")
        assert [(p.role, p.get("config_generation")) for p in snapshot.processes[1:]] in (
            [("retiring", 1), ("worker", 2)],
            [("worker", 2), ("retiring", 1)],
        )
        assert snapshot["timers"] == 0


def test_nginx_without_a_master_is_its_own_worker(serve):
    server = serve(main="master_process off;")
    snapshot = server.snapshot()
    assert (snapshot.master, snapshot["pid"], snapshot["timers"]) == (None, server.pid, 0)


def test_reloads_are_counted_even_when_nobody_looks_and_a_respawn_is_none(serve):
    server = serve()
    for count in range(2, 5):
        os.kill(server.pid, signal.SIGHUP)
        assert wait_until(lambda n=count: server.error_log.read_text().count("start worker processes") == n, 5)
    proberlib.drain_wait(server)
    worker = server.snapshot("pid")["pid"]
    os.kill(worker, signal.SIGKILL)
    assert wait_until(lambda: not procfs.is_alive(worker), 5)
    assert server.snapshot("config_generation")["config_generation"] == 4


def test_a_read_straight_after_a_request_never_sees_it_in_flight(serve):
    server = serve()
    server.get()
    names = ("fds", "timers", "connections_used", "heap_chunks")
    readings = set()
    for _ in range(150):
        server.get()
        snapshot = server.snapshot(*names)
        readings.add(tuple(snapshot.number(name) for name in names))
    assert len(readings) == 1


def test_reading_does_not_disturb_the_worker(serve):
    server = serve()
    worker = server.snapshot("pid")["pid"]
    before = procfs.status(worker).switches, procfs.memory_kb(worker)[1]
    server.snapshot()
    assert (procfs.status(worker).switches, procfs.memory_kb(worker)[1]) == before


def test_a_worker_that_never_rests_gives_no_memory_gauges(serve):
    server = serve()
    worker = server.snapshot("pid")["pid"]
    os.kill(worker, signal.SIGSTOP)
    try:
        snapshot = server.snapshot("fds", "cycle_used")
    finally:
        os.kill(worker, signal.SIGCONT)
    assert snapshot["fds"] > 0
    assert "never came to rest" in snapshot["cycle_used"].reason


def test_without_the_tunables_the_heap_is_unavailable_with_the_cure(serve):
    snapshot = serve(tunables=False).snapshot()
    assert "GLIBC_TUNABLES=glibc.malloc.tcache_count=0" in snapshot["heap_chunks"].reason
    assert snapshot["cycle_used"] > 0


def test_under_jemalloc_only_the_heap_is_unavailable(serve):
    snapshot = serve(env={"LD_PRELOAD": str(support.LIBRARIES / "libjemalloc.so.2")}).snapshot()
    assert "jemalloc" in snapshot["heap_bytes"].reason
    assert snapshot["heap_bytes"].kind is UnavailableKind.FOREIGN_ALLOCATOR
    assert (snapshot["timers"], snapshot["connections_used"]) == (0, 2)


def test_a_server_that_is_gone_gives_an_error_not_zeros(serve):
    server = serve()
    server.stop()
    with pytest.raises(proberlib.ProberError, match="is not running"):
        server.snapshot()
