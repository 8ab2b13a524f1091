"""What the commands of a hunt may change and reach, and how much of that this kernel can enforce."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

from proberlib.errors import ProberError, UsageError
from proberlib.process import kernel
from proberlib.process.isolation import isolate
from proberlib.process.sandbox import landlock
from proberlib.process.sandbox.plan import Plan

Address = tuple[IPv4Address | IPv6Address, int]

_SCRATCH_FOLDERS = (Path("/tmp"), Path("/var/tmp"), Path("/dev/shm"))
_KERNEL_FOLDERS = (Path("/proc"), Path("/sys"), Path("/dev"))
_MOST_LAYERS = 32


@dataclass(frozen=True)
class Confinement:
    opened: Sequence[Path] = ()
    """The folders of --allow-write."""
    allow_unisolated: bool = False
    """Whether to go on where the kernel cannot enforce it."""
    own: Sequence[Path] = ()
    """Temporary folders of ours, besides the prefix, that a command may write in."""
    is_sealed: bool = False
    """Whether the machine's sockets are forbidden."""
    has_private_network: bool = False

    @classmethod
    def of(cls, allow_write: Iterable[str], *, allow_unisolated: bool) -> Confinement:
        opened = []
        for name in allow_write:
            if not os.path.isdir(name):
                raise UsageError(f"--allow-write wants a folder, and {name!r} is none")
            if os.path.samefile(name, "/"):
                raise UsageError("--allow-write / would open the whole machine; name the folders that must change")
            opened.append(Path(name).resolve())
        return cls(opened, allow_unisolated)

    def sealed(self) -> Confinement:
        """This process moves into a private network if it can, so call this before it has a thread or a socket."""
        return replace(self, is_sealed=True, has_private_network=isolate() is None)

    @property
    def guards_files(self) -> bool:
        """Whether the kernel keeps a command from changing files and from signalling other processes."""
        means = kernel.means()
        if means.has_seccomp:
            return means.has_mounts or means.landlock_abi > 0
        return means.has_mounts and means.landlock_abi >= landlock.SIGNALS_ABI

    @property
    def guards_sockets(self) -> bool:
        """Whether the kernel keeps a command from every socket of the machine."""
        means = kernel.means()
        if means.has_seccomp:
            return self.is_sealed
        return self.has_private_network and means.landlock_abi >= landlock.UNIX_SOCKETS_ABI

    def require_enforced(self, danger: str) -> None:
        """For code that could do anything. Raises ProberError."""
        if not (self.allow_unisolated or (self.guards_files and self.guards_sockets)):
            raise refusal(danger)

    def is_writable(self, folder: Path) -> bool:
        return any(folder.is_relative_to(top.resolve()) for top in (*self.own, *self.opened))

    def plan(
        self, layers: Iterable[Path] = (), addresses: Iterable[Address] = (), sockets: Iterable[Path] = ()
    ) -> Plan:
        """`layers` are the folders that it may want to write in, the likeliest first.

        `addresses` are those of our own listeners. `sockets` are the unix sockets that it may need unless it is sealed.
        """
        wanted = [Path(os.path.realpath(folder)) for folder in (*_SCRATCH_FOLDERS, *layers)]
        chosen = [folder for folder in layerable(wanted) if not self.is_writable(folder)][:_MOST_LAYERS]
        plan = self._bare_plan()
        plan.layers = [bytes(folder) for folder in chosen]
        if not self.is_sealed:
            real = {Path(os.path.realpath(path)) for path in (*sockets, *kernel.bound_sockets())}
            covered = [path for path in real if any(map(path.is_relative_to, chosen))]
            plan.kept_sockets = [bytes(path) for path in covered if os.path.exists(path) and path.is_socket()]
        if plan.addresses is not None:
            plan.addresses = [(host.packed, port) for host, port in addresses]
        return plan

    def _bare_plan(self) -> Plan:
        means = kernel.means()
        return Plan(
            own=[bytes(folder.resolve()) for folder in self.own],
            opened=[bytes(folder) for folder in self.opened],
            is_sealed=self.is_sealed,
            addresses=[] if self.is_sealed and not self.has_private_network else None,
            uses_mounts=means.has_mounts,
            landlock_abi=means.landlock_abi,
            uses_seccomp=means.has_seccomp,
        )


def refusal(danger: str, details: Sequence[str] = ()) -> ProberError:
    headline = f"{danger}, and the kernel cannot prevent that here: {kernel.means().lacks()}"
    cure = "see `proberlib doctor` for the cure or, if no harm can come of it, pass --allow-unisolated"
    return ProberError("\n".join([headline, *details, cure]))


def layerable(folders: Iterable[Path]) -> list[Path]:
    """Those of these real paths that can take a layer. A layer would hide whatever is mounted within its folder."""
    if not kernel.means().has_mounts:
        return []
    mount_points = kernel.mount_points()
    found = []
    for folder in dict.fromkeys(folders):
        is_the_kernels = any(map(folder.is_relative_to, _KERNEL_FOLDERS))
        is_scratch = any(map(folder.is_relative_to, _SCRATCH_FOLDERS))
        inside = os.path.join(folder, "")
        holds_a_mount = any(point.startswith(inside) for point in mount_points)
        if os.path.isdir(folder) and not holds_a_mount and (is_scratch or not is_the_kernels):
            found.append(folder)
    return found
