"""The folder in which builds are kept. Several runs may use it at once, and it is bounded in size.

It is a flat set of entries, each a folder with two locks. A process holds the first, shared, from its first use of
the entry until it exits, since a hunt loads a module again at every boot. Only an entry that nobody holds is deleted.
The second lock is taken by whoever changes the entry.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from proberlib.building.recipe import BuildFailed
from proberlib.process.folders import remove_folder
from proberlib.settings import Settings

MAX_BYTES = 1 << 30
_IN_USE, _CHANGING, _SIZE = ".in-use", ".changing", ".size"
_held: dict[Path, int] = {}
"""The descriptor of each entry's first lock."""


def digest(*parts: object) -> str:
    """Of JSON values and paths."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    """Empty for a file that cannot be read."""
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:20]
    except OSError:
        return ""


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.realpath(folder))

    @classmethod
    def of(cls, settings: Settings) -> Cache:
        import platformdirs

        return cls((settings.cache or platformdirs.user_cache_path("proberlib")) / "builds")

    @classmethod
    def holding(cls, file: Path) -> Cache:
        """The cache of which `file` is a product."""
        return cls(file.parent.parent)

    def use(self, name: str) -> Path:
        """The entry's folder, which may be new and empty. It stays until this process exits."""
        entry = self.folder / name
        try:
            while not _is_held(entry):
                _try_to_hold(entry)
            os.utime(entry / _IN_USE)
        except OSError as error:
            raise BuildFailed(
                f"cannot keep builds in {self.folder}: {error.strerror}; name another folder with PROBER_CACHE"
            ) from None
        return entry

    def keep(self, path: Path) -> None:
        """Let a file or folder stay until this process exits, if it is in this cache."""
        if path.is_relative_to(self.folder):
            self.use(path.relative_to(self.folder).parts[0])

    @contextmanager
    def changing(self, name: str) -> Iterator[Path]:
        """As `use`, and nobody else changes the entry meanwhile."""
        entry = self.use(name)
        with (entry / _CHANGING).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield entry

    def trim(self) -> None:
        """Delete the entries that were used longest ago, until the rest fits in MAX_BYTES."""
        ages = {}
        for entry in self.folder.iterdir():
            with suppress(OSError):
                ages[entry] = (entry / _IN_USE).stat().st_mtime
        total = 0
        for entry in sorted(ages, key=ages.__getitem__, reverse=True):
            with suppress(OSError):
                total += _size(entry)
                if total > MAX_BYTES:
                    _delete_unless_held(entry)


def _is_held(entry: Path) -> bool:
    """A lock on a file that was deleted meanwhile holds nothing."""
    return entry in _held and os.fstat(_held[entry]).st_nlink > 0


def _try_to_hold(entry: Path) -> None:
    entry.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        descriptor = os.open(entry / _IN_USE, os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        _held[entry] = descriptor


def _delete_unless_held(entry: Path) -> None:
    """Raises BlockingIOError if it is held."""
    with (entry / _IN_USE).open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # It leaves its name at one go, so that nobody finds half of it. If we are killed, the next trim goes on.
        doomed = entry.rename(entry.with_name(f"deleted-{os.urandom(5).hex()}"))
        remove_folder(str(doomed))


def _size(entry: Path) -> int:
    """It is measured again only if the entry was used since the last time."""
    note = entry / _SIZE
    with suppress(OSError, ValueError):
        if entry not in _held and note.stat().st_mtime_ns > (entry / _IN_USE).stat().st_mtime_ns:
            return int(note.read_text())
    size = 0
    for parent, _, names in os.walk(entry):
        size += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
    note.write_text(str(size))
    return size
