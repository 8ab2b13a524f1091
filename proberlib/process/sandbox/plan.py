"""What one command may change and reach."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

HARMLESS_DEVICES = (b"/dev/null", b"/dev/zero", b"/dev/full", b"/dev/random", b"/dev/urandom")


class Plan:
    """It goes to the supervisor as its `vars`. Every path is absolute and has no link in it."""

    def __init__(
        self,
        *,
        own: Sequence[bytes],
        opened: Sequence[bytes] = (),
        layers: Sequence[bytes] = (),
        kept_sockets: Sequence[bytes] = (),
        is_sealed: bool = False,
        addresses: Sequence[tuple[bytes, int]] | None = None,
        refusals: bytes = b"",
        uses_mounts: bool = False,
        landlock_abi: int = 0,
        uses_seccomp: bool = False,
    ) -> None:
        self.own = own
        """Our temporary folders. It may write in them, and connect to the sockets in them."""
        self.opened = opened
        """The user's folders that it may really change."""
        self.layers = layers
        """Folders that it may seem to change. What it writes there is gone when it ends."""
        self.kept_sockets = kept_sockets
        """Unix sockets that a layer must not cut off."""
        self.is_sealed = is_sealed
        """Whether the machine's sockets are forbidden."""
        self.addresses = addresses
        """On the machine's network, the packed IP addresses and ports that a sealed command may still reach."""
        self.refusals = refusals
        """If given, the file in which the referee notes the folders where a write was refused."""
        self.uses_mounts = uses_mounts
        self.landlock_abi = landlock_abi
        self.uses_seccomp = uses_seccomp


def is_within(path: bytes, folders: Sequence[bytes]) -> bool:
    return any((path + b"/").startswith(folder.rstrip(b"/") + b"/") for folder in folders)
