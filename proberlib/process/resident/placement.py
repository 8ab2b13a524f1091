"""Where in the cgroup v2 hierarchy a run may go without escaping a limit that its caller is under."""

from __future__ import annotations

import errno
import fcntl
import os
import time
from contextlib import contextmanager, suppress

from proberlib.process.channel import readable
from proberlib.process.resident import tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

PREFIX = "proberlib-"
_LEAF = PREFIX + "caller"
_PATIENCE_S = 5
_BOOT_WITH_CGROUPS = "boot the host with systemd.unified_cgroup_hierarchy=1 and without cgroup_disable=memory"


class NoCgroup(Exception):
    """Why this run cannot have a cgroup. By default, the `cure` is to have one delegated."""

    def __init__(self, reason: str, cure: str | None = None) -> None:
        super().__init__(reason)
        user = "--user " if os.geteuid() else ""
        delegation = f"run alone in a delegated cgroup v2, such as under `systemd-run {user}--scope -p Delegate=yes`"
        self.cure = cure or delegation


def read(directory: str, name: str) -> str:
    with open(f"{directory}/{name}", "rb") as file:
        return os.fsdecode(file.read())


def write(directory: str, name: str, value: object) -> None:
    # Without O_CREAT, which would turn a missing file's ENOENT into EACCES.
    descriptor = os.open(f"{directory}/{name}", os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def subgroups(directory: str) -> list[str]:
    return [entry.path for entry in os.scandir(directory) if entry.is_dir()]


def persist(action: Callable[[], object]) -> None:
    """Repeat while the kernel says that it is busy. tenacity is too slow to import here."""
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        try:
            action()
            return
        except OSError as error:
            if error.errno not in (errno.EBUSY, errno.EAGAIN) or time.monotonic() > deadline:
                raise
        readable((), 0.002)


def _own() -> tuple[str, str]:
    """The mount point, and our own cgroup's directory below it."""
    own = next((line[3:] for line in read("/proc/self", "cgroup").splitlines() if line[:3] == "0::"), "")
    # The last mount hides the earlier ones.
    for line in reversed(read("/proc/self", "mountinfo").splitlines()):
        if own and " - cgroup2 " in line:
            root, mount = line.split()[3:5]
            relative = os.path.relpath(own, root)
            if ".." not in f"{root}/{own}/{relative}".split("/"):
                return mount, os.path.normpath(f"{mount}/{relative}")
    raise NoCgroup("cgroup v2 is not mounted", _BOOT_WITH_CGROUPS)


def home() -> str:
    """The cgroup that the caller was started in."""
    return _own()[1].removesuffix("/" + _LEAF)


@contextmanager
def exclusively() -> Iterator[None]:
    """Keeps one run from turning the memory controller off while another is setting up under it."""
    descriptor = os.open(home(), os.O_RDONLY)
    try:
        persist(lambda: fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def _limit_on(directory: str) -> str | None:
    for name in sorted(os.listdir(directory)):
        if name.endswith((".max", ".high")):
            words = read(directory, name).split()
            # cpu.max ends with its period; io.max and its like hold "DEVICE KEY=VALUE...".
            values = words[:1] if name == "cpu.max" else [word.rpartition("=")[2] for word in words]
            # An unset hugetlb limit can read as a number near 2**63.
            if any(value.isdigit() and int(value) < 1 << 62 for value in values):
                return name
    return None


def find_parent(may_move: bool) -> str:
    """The nearest cgroup, ours or above it, whose children have the memory controller."""
    mount, own = _own()
    if "memory" not in read(mount, "cgroup.controllers").split():
        raise NoCgroup("cgroup v2 has no memory controller here", _BOOT_WITH_CGROUPS)
    if may_move and _step_aside(own):
        return own
    directory = own
    while "memory" not in read(directory, "cgroup.subtree_control").split():
        if limit := _limit_on(directory):
            raise NoCgroup(f"a cgroup beside ours would escape {directory}/{limit}")
        if directory == mount:
            raise NoCgroup(f"the memory controller is not enabled below {mount}")
        directory = os.path.dirname(directory)
    return directory


def _move_all(source: str, target: str) -> None:
    for pid in read(source, "cgroup.procs").split():
        with suppress(ProcessLookupError):
            write(target, "cgroup.procs", pid)


def _step_aside(own: str) -> bool:
    """Only an empty cgroup can give its children a controller, so a caller alone in one moves to a leaf."""
    caller = os.getppid()
    if (
        os.path.basename(own).startswith(PREFIX)
        or not os.path.exists(f"{own}/memory.max")
        or not os.access(f"{own}/cgroup.subtree_control", os.W_OK)
        or not set(map(int, read(own, "cgroup.procs").split())) <= {caller, *tree.descendants([caller])}
    ):
        return False

    def vacate() -> None:
        _move_all(own, f"{own}/{_LEAF}")
        write(own, "cgroup.subtree_control", "+memory")

    os.makedirs(f"{own}/{_LEAF}", exist_ok=True)
    persist(vacate)
    return True


def step_back() -> None:
    """Undo the move to a leaf, if there was one and no other run still needs it."""
    parent = home()
    leaf = f"{parent}/{_LEAF}"

    def return_home() -> None:
        _move_all(leaf, parent)
        os.rmdir(leaf)

    if subgroups(parent) == [leaf]:
        write(parent, "cgroup.subtree_control", "-memory")
        persist(return_home)
