from contextlib import nullcontext

import pytest

import proberlib
from proberlib.oracles import baseline as baselines
from proberlib.oracles.growth import Growth
from tests import support


def test_no_growth_passes_a_healthy_server_and_names_a_leak(serve):
    server = serve("leak none;", server="location /bad { leak file path=/etc/passwd; }")
    with proberlib.no_growth(server):
        server.get("/")
    with pytest.raises(AssertionError) as failure, proberlib.no_growth(server, "fds", "timers"):
        server.get("/bad")
    assert str(failure.value).endswith("is +1, want no growth\n  1 descriptor: /etc/passwd")
    assert "timers" not in str(failure.value)


def test_a_drip_that_every_delta_allows_crosses_the_baseline(serve):
    server = serve("leak cycle size=8;")
    baseline = proberlib.Baseline(server, "cycle_used")
    for _ in range(10):
        with proberlib.no_growth(server, "cycle_used", at_most=16):
            server.get()
    assert baseline.check(at_most=80) == {"cycle_used": 80}
    with pytest.raises(AssertionError, match=r"is \+80, want at most \+79"):
        baseline.check(at_most=79)


def test_a_gauge_that_falls_on_a_leak_is_judged_that_way(serve):
    server = serve("leak connection;")
    with pytest.raises(AssertionError, match=r"free: \d+ -> \d+ is -1"), proberlib.no_growth(server, "free"):
        server.get()


def test_what_a_timer_frees_soon_is_no_growth(serve):
    server = serve("leak deferred;")
    with proberlib.no_growth(server, "timers"):
        assert server.get().status == 200


def test_an_earlier_requests_timer_does_not_cancel_a_leak(serve):
    server = serve("leak deferred hold=200;", server="location /bad { leak timer; }")
    server.get()
    with pytest.raises(AssertionError, match="leaky_forgotten_timer"), proberlib.no_growth(server, "timers"):
        server.get("/bad")


def test_a_crash_does_not_wipe_the_slate(serve):
    server = serve("leak file; leak crash after=3;")
    before = server.snapshot()
    with pytest.raises(AssertionError, match="worker replaced"), proberlib.no_growth(server, "fds"):
        [server.get() for _ in range(3)]
    with pytest.raises(AssertionError, match="worker replaced"):
        proberlib.delta(before, server.snapshot(), "fds")


@pytest.mark.parametrize("gauge", ["heap_chunks", "slab_used", "flavor", "no_such_gauge"])
def test_a_gauge_with_no_number_is_rejected_by_name(serve, gauge):
    with pytest.raises(proberlib.GaugeUnavailable, match=f'gauge "{gauge}"'):
        proberlib.Baseline(serve(tunables=False), gauge)


def test_the_blocks_own_exception_is_not_masked(serve):
    server = serve("leak file;")
    with pytest.raises(ZeroDivisionError), proberlib.no_growth(server):
        server.get().status / 0


def test_an_exact_check_fails_on_a_fall_as_on_a_rise(serve):
    server = serve("leak file;")
    with server.connect():
        server.get()
        baseline = proberlib.Baseline(server, "fds")
        assert baseline.check(exact=True) == {"fds": 0}
    with pytest.raises(AssertionError, match="is -1, want no change"):
        baseline.check(exact=True)
    assert baseline.check() == {"fds": -1}
    server.get(), server.get()
    with pytest.raises(AssertionError, match=r"is \+1, want no change"):
        baseline.check(exact=True, at_most=5)


def test_the_master_is_followed_across_reloads_only_on_request(serve):
    server = serve(http="leak_on_reload file;")
    master, workers = proberlib.Baseline(server, master=True, across_reloads=True), proberlib.Baseline(server)
    of_new_workers = proberlib.Baseline(server, "timers", across_reloads=True)
    old = server.snapshot("pid")["pid"]
    server.reload()
    assert master.check(at_most=10**6).items() >= {"fds": 1, "cycle_cleanup": 0}.items()
    assert "timers" not in master.check(at_most=10**6)
    assert of_new_workers.check() == {"timers": 0}
    with pytest.raises(AssertionError, match=rf"worker replaced \(pid {old} by {server.snapshot('pid')['pid']}\)"):
        workers.check()


@pytest.mark.parametrize(
    ("kind", "gauge"),
    [
        ("mmap", "mapped_kb"),
        support.weekly("pool", "pool_bytes"),
        support.weekly("temp_file", "temp_files"),
        ("none", None),
    ],
)
def test_a_star_asks_for_every_gauge_and_the_default_stays_as_it_was(serve, kind, gauge):
    server = serve(f"leak {kind};")
    server.get()
    with proberlib.no_growth(server):
        server.get()
    with (
        pytest.raises(proberlib.CheckFailed, match=gauge) if gauge else nullcontext(),
        proberlib.no_growth(server, "*"),
    ):
        server.get()


def test_a_star_says_what_it_leaves_out(serve):
    server = serve(tunables=False)
    assert list(proberlib.Baseline(server, "*").not_measured) == ["heap_chunks", "heap_bytes"]
    with pytest.warns(UserWarning, match="heap_.* is not measured"), proberlib.no_growth(server, "*"):
        pass


def test_by_default_the_workers_timers_are_checked_and_the_masters_gauges_are_its_own(serve):
    server = serve("leak timer; leak file;", tunables=False)
    workers, master = proberlib.Baseline(server), proberlib.Baseline(server, master=True)
    server.get()
    assert (workers.check(at_most=10**6)["timers"], master.check()["fds"], workers.not_measured) == (1, 0, {})


def test_a_master_does_not_miss_the_gauges_that_only_a_worker_has(serve, monkeypatch):
    server = serve()
    monkeypatch.setattr(baselines, "unreadable", lambda _: {"timers": "why", "fds": "why"})
    left_out = [list(proberlib.Baseline(server, "*", master=master).not_measured) for master in (False, True)]
    assert left_out == [["timers", "fds"], ["fds"]]


def test_a_counter_of_a_modules_own_leaks_by_rising():
    assert baselines._leaked(Growth("zone.foo_nodes", 5, 7)) == 2
