"""Arranging the guest's cgroups, without the code that is under test."""

import os
from pathlib import Path

from proberlib.waiting import wait_until
from tests import support

ROOT = Path("/sys/fs/cgroup")
# The checkout's owner can read it whatever its modes are.
USER = support.ROOT.stat().st_uid or 1000


def below(cgroup):
    return sorted(Path(folder) for folder, _, _ in os.walk(cgroup))[1:]


def delegate(cgroup):
    for name in ".", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads":
        os.chown(cgroup / name, USER, USER)


def leaf_under(cgroup):
    """Makes `cgroup` a process-free parent with the memory controller enabled."""
    (cgroup / "cgroup.subtree_control").write_text("+memory +pids")
    (cgroup / "leaf").mkdir()
    return cgroup / "leaf"


def remove(cgroup):
    (cgroup / "cgroup.kill").write_text("1")
    assert wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), 30)
    for folder in reversed([cgroup, *below(cgroup)]):
        folder.rmdir()
