from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import proberlib
from proberlib.errors import UsageError
from proberlib.oracles import slope
from proberlib.oracles.slope import Slope
from proberlib.server.server import target_of


@settings(derandomize=True, deadline=None, database=None)
@given(growth=st.integers(-(10**20), 10**20), ops=st.integers(1, 10**6), thousandths=st.integers(-(10**7), 10**7))
def test_the_bound_is_exact(growth, ops, thousandths):
    bound = f"{'-' * (thousandths < 0)}{abs(thousandths) // 1000}.{abs(thousandths) % 1000:03}"
    for total in (growth, thousandths * ops // 1000, thousandths * ops // 1000 + 1):
        assert Slope("x", 0, total, ops, bound, ()).passed == (total <= Fraction(thousandths, 1000) * ops)


@pytest.mark.parametrize(
    ("last", "bound", "line"),
    [
        (101, "0", "100 -> 101 over 60 ops = +1 total (~1/op), want <= 0/op over 60 ops"),
        (100, "-1", "100 -> 100 over 60 ops = 0 total (~0/op), want <= -1/op over 60 ops"),
        (39, "0", "100 -> 39 over 60 ops = -61 total (~-1/op), within 0/op over 60 ops"),
        (130, "0.5", "100 -> 130 over 60 ops = +30 total (~1/op), within 0.5/op over 60 ops"),
    ],
)
def test_the_line_is_the_shell_harnesss(last, bound, line):
    assert str(Slope("fds", 100, last, 60, bound, ())) == f'slope: "fds" {line}'


def test_the_warm_up_is_not_counted(serve):
    server = serve("leak cycle size=8 first=10;")
    assert proberlib.slope_check(server, "cycle_used", warmup=10, ops=20).growth == 0


def test_a_failure_shows_the_series_and_the_evidence(serve):
    server = serve("leak timer every=2;")
    assert proberlib.slope_check(server, "timers", ops=20, max_per_op=0.5).growth == 10
    with pytest.raises(AssertionError) as failure:
        proberlib.slope_check(server, "timers", warmup=0, ops=20, max_per_op=0.45)
    assert failure.value.evidence == (
        "after 0, 5, 10, 15, 20 ops: 15, 17, 20, 22, 25",
        "10 timers with handler leaky_forgotten_timer (ngx_http_leaky_module.so)",
    )


@pytest.mark.parametrize("probe", [False, True])
def test_several_workers_are_summed(serve, probe):
    server = serve("leak cycle size=8;", workers=4, listen="reuseport", probe=probe)
    assert proberlib.slope_check(server, "cycle_used", max_per_op=8).growth == 8 * 60


def test_a_shared_zone_is_not_counted_once_per_worker(serve):
    server = serve("leak slab;", workers=4, listen="reuseport", http="leaky_zone z 1m;")
    assert proberlib.slope_check(server, "shm_bytes", max_per_op=32).growth == 32 * 60


def test_the_heap_is_read_from_outside_beside_a_modules_probe(serve):
    with pytest.raises(AssertionError, match=r"\+60 total(.|\n)*blocks of 32 bytes"):
        proberlib.slope_check(serve("leak malloc size=16;", probe=True), "heap_chunks")


@pytest.mark.parametrize(
    ("gauge", "keywords", "error"),
    [
        ("fds", {"max_per_op": "0kB"}, UsageError),
        ("fds", {"max_per_op": float("nan")}, UsageError),
        ("", {}, UsageError),
        ("fds", {"warmup": -1}, UsageError),
        ("fds", {"ops": 0}, proberlib.CheckFailed),
    ],
)
def test_a_check_that_could_prove_nothing_is_refused_before_any_request(gauge, keywords, error):
    with pytest.raises(error, match=r"must be|needs the name"):
        proberlib.slope_check(None, gauge, **keywords)


def test_one_operation_is_enough_and_the_bound_is_kept_as_a_decimal(serve):
    server = serve()
    bounds = [proberlib.slope_check(server, "fds", ops=1, max_per_op=bound).max_per_op for bound in (1e-7, "0.50")]
    assert bounds == ["0.0000001", "0.50"]


@pytest.mark.parametrize(("status", "is_noted"), [(199, True), (200, False), (399, False), (400, True)])
def test_a_status_that_may_have_missed_the_code_is_noted(status, is_noted):
    assert bool(slope._status_notes("/", Counter({204: 5, status: 1}))) == is_noted


@pytest.mark.parametrize(("gauge", "is_noted"), [("free", True), ("fds", False), ("zone.foo_nodes", False)])
def test_a_gauge_that_falls_on_a_leak_is_noted(gauge, is_noted):
    assert bool(slope._direction_notes(gauge)) == is_noted


def test_the_note_counts_the_requests_after_the_warm_up(serve):
    [note] = proberlib.slope_check(serve("return 404;"), "fds", ops=3).notes
    assert "answered 404 x3;" in note


@pytest.mark.parametrize(("warmup", "when"), [(1, "during the warm-up"), (0, "at sample 1")])
def test_a_request_that_fails_fails_the_check(serve, monkeypatch, warmup, when):
    def time_out(_path):
        raise TimeoutError("no answer")

    server = serve()
    monkeypatch.setattr(target_of(server), "get", time_out)
    with pytest.raises(proberlib.CheckFailed, match=f"failed {when}: no answer"):
        proberlib.slope_check(server, "fds", warmup=warmup)
