"""What a check of every gauge takes off, on snapshots that are made up."""

import pytest

from proberlib.errors import CheckFailed, GaugeUnavailable
from proberlib.oracles import growth
from proberlib.probe.gauges import WATCHED, Unavailable, UnavailableKind
from proberlib.probe.snapshot import Item, ProcessSnapshot, Snapshot


def snapshot(inventory=(), **values):
    return Snapshot([ProcessSnapshot(7, "worker", dict.fromkeys(WATCHED, 1000) | values, dict(inventory))])


def grown(before, after):
    return {change.gauge: change.amount for change in growth.every_growth(before, after) if change.amount}


@pytest.mark.parametrize(("gained", "expected"), [(32, {}), (33, {"heap_bytes": 33})])
def test_a_block_that_was_replaced_may_gain_as_much_as_malloc_pads(gained, expected):
    before, after = snapshot({Item("heap", "32"): 1}), snapshot({Item("heap", "64"): 1}, heap_bytes=1000 + gained)
    assert grown(before, after) == expected


def test_tls_sessions_are_taken_off_the_shared_zones():
    sessions = Item("slab", "tls", "sessions")
    before, after = snapshot({sessions: 100}), snapshot({sessions: 300}, shm_bytes=1208)
    assert grown(before, after) == {"shm_bytes": 8}


@pytest.mark.parametrize(
    ("kind", "expected"), [(UnavailableKind.FOREIGN_ALLOCATOR, {}), (UnavailableKind.NO_TUNABLES, {"mapped_kb": 4})]
)
def test_mappings_mean_nothing_under_another_allocator(kind, expected):
    heap = Unavailable("it cannot be read", kind)
    assert grown(snapshot(heap_chunks=heap), snapshot(heap_chunks=heap, mapped_kb=1004)) == expected


def test_a_check_of_no_gauge_at_all_fails():
    nothing = snapshot(**dict.fromkeys(WATCHED, Unavailable("permission denied")))
    with pytest.raises(GaugeUnavailable, match="no gauge can be read: permission denied"):
        grown(nothing, nothing)


def test_a_worker_that_is_gone_with_no_successor_is_named():
    with pytest.raises(CheckFailed, match=r"pid 8 by none"):
        growth.require_same_pids({7, 8}, {7})
