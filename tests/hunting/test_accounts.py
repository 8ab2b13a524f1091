"""When the leak search has seen enough, on growths that are made up."""

from collections import Counter
from types import SimpleNamespace

import pytest

from proberlib.hunting.explain.accounts import Accounts
from proberlib.trace.growth import Accumulation, Origin
from proberlib.verdict.findings import Finding

FEWEST, QUIET, MOST = 8, 800, 1500
HEAP = ("heap_chunks", "heap_bytes")


def found(per_op, gauge="heap_chunks", process="worker", ops=1000):
    return Finding("get", process, gauge, per_op, [], ops)


def growth(taken, ops=8, *, each=1, gauge="heap_chunks", period=1, occasions=8, in_master=False):
    takings = [SimpleNamespace(moves={gauge: each})]
    origin = Origin("heap block", in_master, ())
    return Accumulation(origin, takings, ops, taken, 0, Counter({gauge: taken * each}), occasions, period)


def accounts(*findings, quiet=QUIET):
    return Accounts(findings, [HEAP, ("fds",)], FEWEST, quiet, MOST)


@pytest.mark.parametrize(
    ("per_op", "growths", "needed"),
    [
        (1, [growth(8)], FEWEST),
        (3, [growth(8), growth(16)], FEWEST),
        (0.01, [growth(2, 200, period=100)], FEWEST),
        (1, [growth(8, period=None)], QUIET),
        (2, [growth(8), growth(8, period=None)], QUIET),
        (1.01, [growth(8)], QUIET),
        (1.99, [growth(8)], QUIET),
        (2, [growth(8)], MOST),
        (0.6, [growth(8)], MOST),
        (1, [], MOST),
        (1, [growth(8, in_master=True)], MOST),
    ],
)
def test_the_search_ends_as_soon_as_the_rates_agree(per_op, growths, needed):
    assert accounts(found(per_op)).ops_needed(growths) == needed


def test_the_finding_that_is_least_explained_decides():
    assert accounts(found(1, "fds"), found(1.01)).ops_needed([growth(8)]) == MOST


@pytest.mark.parametrize(
    ("gained", "growths", "add_up"),
    [
        (1001.7, [growth(8)], True),
        (1001.8, [growth(8)], False),
        (998.2, [growth(8)], False),
        # One more or less of a leak on every hundredth operation.
        (12.7, [growth(2, 200, period=100)], True),
        (12.8, [growth(2, 200, period=100)], False),
        (1001.8, [growth(8, period=None)], False),
        (1001.7, [growth(8, period=None)], True),
        # Beside large blocks, a leak of 8 bytes in every 800 operations must still show.
        (4096_010.4, [growth(8, each=4096)], True),
        (4096_010.6, [growth(8, each=4096)], False),
        (4097_001.8, [growth(8, each=4096), growth(8)], False),
        (0, [], False),
    ],
)
def test_rates_add_up_only_if_no_leak_that_a_hunt_could_convict_fits_in_the_gap(gained, growths, add_up):
    finding = found(gained / 1000)
    assert accounts(finding).add_up(finding, growths) == add_up


def test_a_gap_as_large_as_the_slack_still_adds_up():
    # Powers of two keep the arithmetic exact. The slack is half a block for rounding and half for a rare leak.
    finding = found(1025 / 1024, ops=1024)
    assert accounts(finding, quiet=2048).add_up(finding, [growth(8)])


def test_a_growth_of_another_gauge_does_not_keep_a_rate_from_being_exact():
    assert accounts(found(1)).ops_needed([growth(8), growth(8, gauge="fds", period=None)]) == FEWEST


def test_a_longer_hunt_leaves_a_smaller_gap_and_a_shorter_one_no_larger():
    finding = found(1.001)
    assert not accounts(finding, quiet=8000).add_up(finding, [growth(8)])
    assert not accounts(finding, quiet=8).add_up(found(1.002), [growth(8)])


def test_a_growth_explains_the_findings_of_its_own_gauge_or_else_of_its_ledger():
    chunks, size, fds, of_master = found(1), found(16, "heap_bytes"), found(1, "fds"), found(1, process="master")
    assert accounts(chunks, size, fds, of_master).explained_by([growth(8)]) == [chunks]
    assert accounts(size, fds).explained_by([growth(8)]) == [size]
    assert accounts(chunks, of_master).explained_by([growth(8, in_master=True)]) == [of_master]


def test_more_is_held_than_the_gauge_saw():
    assert [accounts(found(1), found(1, "fds")).show_too_much([growth(n)]) for n in (10, 11)] == [False, True]


def test_two_survivors_count_only_if_their_rate_fits_or_nothing_else_grew():
    steady, rare = growth(8, occasions=3), growth(2, occasions=2)
    assert accounts(found(1.25)).convincing([steady, rare]) == [steady, rare]
    assert accounts(found(1.25), found(1, "fds")).convincing([steady, rare]) == [steady]
    assert accounts(found(1)).convincing([rare]) == [rare]
