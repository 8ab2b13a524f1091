"""A real cgroup with one of its files made to fail, and runs that overlap."""

import errno
import os
import subprocess
import sys

import pytest

from proberlib.process.resident import cgroup as module
from proberlib.process.resident.placement import NoCgroup
from tests.guest.cgroups import ROOT, below
from tests.process.trees import MIB


def create():
    return module.Cgroup.create(64 * MIB, False, "limited")


def break_file(monkeypatch, verb, broken, code):
    real = getattr(module, verb)

    def faulty(directory, name, *value):
        if name == broken:
            raise OSError(code, os.strerror(code), name)
        return real(directory, name, *value)

    monkeypatch.setattr(module, verb, faulty)


def test_a_missing_swap_limit_is_only_a_warning(monkeypatch):
    break_file(monkeypatch, "write", "memory.swap.max", errno.ENOENT)
    made = create()
    [directory] = below(ROOT)
    assert (directory / "memory.max").read_text() == f"{64 * MIB}\n"
    assert "warning: there is no memory.swap.max" in made.note
    made.release()
    assert below(ROOT) == []


def test_a_failure_halfway_leaves_nothing(monkeypatch):
    break_file(monkeypatch, "write", "memory.oom.group", errno.EIO)
    with pytest.raises(NoCgroup, match="Input/output error"):
        create()
    assert below(ROOT) == []


def test_unreadable_events_are_logged_and_claim_nothing(monkeypatch):
    break_file(monkeypatch, "read", "memory.events", errno.EIO)
    made = create()
    assert not made.exceeded(set())
    report = made.report()
    made.release()
    assert (report["exceeded"], report["oom_kill"]) == (None, None)
    [warning] = made.warnings
    assert "cannot read memory.events" in warning


def test_a_name_left_by_a_dead_run_is_passed_over():
    stale = ROOT / f"proberlib-{os.getpid()}-0"
    stale.mkdir()
    made = create()
    assert len(below(ROOT)) == 2
    made.release()
    assert below(ROOT) == [stale]
    stale.rmdir()


OVERLAPPING = """
from proberlib.process.limits import Limits
from proberlib.process.supervisor import Supervisor
from proberlib import run_bounded
from tests.process.trees import MIB, allocator

print(run_bounded(["cat", "/proc/self/cgroup"], max_memory="48M").stdout, end="")
first, second = (Supervisor(Limits(max_memory=48 * MIB, may_move=True)) for _ in range(2))
first.close()
print(second.start(allocator(), phase="command").wait(), second.ended_early, second.close().memory.mechanism)
print(open("/proc/self/cgroup").read(), end="")
"""


def test_a_library_caller_moves_only_if_asked_and_until_its_last_run_ends(cgroup):
    (cgroup / "memory.max").write_text("400M")
    printed = subprocess.check_output(
        [sys.executable, "-c", OVERLAPPING],
        preexec_fn=lambda: (cgroup / "cgroup.procs").write_text("0"),
        text=True,
    )
    assert printed.splitlines() == [f"0::/{cgroup.name}", "-9 memory cgroup", f"0::/{cgroup.name}"]
    assert below(cgroup) == []
