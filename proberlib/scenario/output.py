"""The output folder: which run has it, and what it keeps of each scenario."""

from __future__ import annotations

import fcntl
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from proberlib.errors import UsageError

DEFAULT_OUTPUT = Path("prober.out")
OUTCOMES = "outcomes.json"
_CURE = "name another with --output or PROBER_OUTPUT"
_MAX_STEM_BYTES = 255 - len(".error.log")


@contextmanager
def claim_output(wanted: Path, say: Callable[[str], object]) -> Iterator[Path]:
    """A folder that no other run writes to meanwhile: `wanted` or, if that is in use, `run-N` inside it."""
    folder, number = wanted, 1
    while (lock := _lock(folder)) is None:
        number += 1
        folder = wanted / f"run-{number}"
    try:
        if folder != wanted:
            say(f"another run is using {wanted}, so this one writes to {folder}")
        yield folder
    finally:
        os.close(lock)


def is_in_use(folder: Path) -> bool:
    lock = _lock(folder)
    if lock is not None:
        os.close(lock)
    return lock is None


def _lock(folder: Path) -> int | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"cannot write to the output folder {folder}: {error.strerror}; {_CURE}") from None
    if not os.access(folder, os.W_OK):
        os.close(descriptor)
        raise UsageError(f"cannot write to the output folder {folder}; {_CURE}")
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        # NFS cannot lock a folder, which is no reason to refuse the run.
        pass
    return descriptor


class ScenarioFiles:
    def __init__(self, output: Path, name: str) -> None:
        stem = _file_stem(name)
        self.log_name = f"logs/{stem}.log"
        self.log = output / self.log_name
        self.error_log = output / "logs" / f"{stem}.error.log"
        self.after_failure = output / "failed" / stem

    def keep(self, prefix: Path | None, failed: bool) -> None:
        """Replaces what an earlier run left with copies from the server's prefix, if there is one."""
        self.error_log.unlink(missing_ok=True)
        shutil.rmtree(self.after_failure, ignore_errors=True)
        if prefix is None:
            return
        with suppress(FileNotFoundError):
            shutil.copyfile(prefix / "logs" / "error.log", self.error_log)
        if not failed:
            return
        for folder in ("conf", "logs"):
            # A socket or a pipe among the logs cannot be copied; the rest still is.
            with suppress(OSError):
                shutil.copytree(prefix / folder, self.after_failure / folder, symlinks=True, dirs_exist_ok=True)


def _file_stem(name: str) -> str:
    """A name that leaves no room for a suffix is cut short, and a checksum keeps it apart from its neighbours."""
    whole = os.fsencode(name)
    if len(whole) <= _MAX_STEM_BYTES:
        return name
    return f"{whole[: _MAX_STEM_BYTES - 9].decode(errors='ignore')}-{zlib.crc32(whole):08x}"
