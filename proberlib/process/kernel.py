"""Which means of confinement this kernel gives us. Each is found by trying it in a child."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from proberlib.process.sandbox import landlock, mounts, seccomp
from proberlib.process.sandbox.box import forbid_new_privileges
from proberlib.process.sandbox.namespaces import in_child
from proberlib.process.sandbox.plan import Plan

# The first kernel that lets a referee allow a call.
_REFEREE_SINCE = (5, 5)


class Means(NamedTuple):
    """A reason is empty if the thing works."""

    why_no_mounts: str
    landlock_abi: int
    why_no_seccomp: str

    @property
    def has_mounts(self) -> bool:
        return not self.why_no_mounts

    @property
    def has_seccomp(self) -> bool:
        return not self.why_no_seccomp

    def names(self) -> str:
        """Those that work, as a list in words."""
        names = []
        if self.has_mounts:
            names.append("namespaces")
        if self.landlock_abi:
            names.append(f"Landlock (ABI {self.landlock_abi})")
        if self.has_seccomp:
            names.append("seccomp")
        return ", ".join(names)

    def lacks(self) -> str:
        reasons = []
        if self.why_no_mounts:
            reasons.append(f"no namespaces ({self.why_no_mounts})")
        if not self.landlock_abi:
            reasons.append("no Landlock")
        if self.why_no_seccomp:
            reasons.append(f"no seccomp ({self.why_no_seccomp})")
        return ", ".join(reasons)


@cache
def means() -> Means:
    # Any folder will do, since the child changes nothing in it.
    plan = Plan(own=[os.path.realpath(tempfile.gettempdirb())])
    # Some sandboxes kill a process for a call that they do not know.
    abi = 0 if in_child(landlock.abi) else landlock.abi()
    return Means(in_child(lambda: mounts.restrict(plan)), abi, _why_no_seccomp())


def _why_no_seccomp() -> str:
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < _REFEREE_SINCE:
        return "the kernel is older than 5.5"

    def install() -> None:
        forbid_new_privileges()
        seccomp.install({}, with_listener=True)

    try:
        return in_child(install, after=lambda child: os.close(os.open(f"/proc/{child}/mem", os.O_RDONLY)))
    except PermissionError:
        return "the memory of a child cannot be read"


@cache
def layers_can_lose_folders() -> bool:
    """Before Linux 6.6, a layer that is held in memory cannot record that a folder with files in it was removed."""
    with tempfile.TemporaryDirectory(prefix="prober.") as top:
        own, layer = Path(top, "own").resolve(), Path(top, "layer").resolve()
        own.mkdir()
        (layer / "a" / "b").mkdir(parents=True)

        def replace_a_folder() -> None:
            mounts.restrict(Plan(own=[bytes(own)], layers=[bytes(layer)]))
            shutil.rmtree(layer / "a")
            (layer / "a").mkdir()

        return not in_child(replace_a_folder)


def mount_points() -> list[str]:
    rows = Path("/proc/self/mountinfo").read_bytes().splitlines()
    # The kernel writes a blank in a path as \040.
    names = [re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), row.split()[4]) for row in rows]
    return [os.fsdecode(name) for name in names]


def bound_sockets() -> list[Path]:
    """The unix sockets with a path that were bound in our network."""
    rows = [line.split(None, 7) for line in Path("/proc/net/unix").read_bytes().splitlines()]
    return [Path(os.fsdecode(name)) for name in {row[7] for row in rows if len(row) == 8} if name.startswith(b"/")]
