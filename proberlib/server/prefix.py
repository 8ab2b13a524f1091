"""The folder that one nginx runs in."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


def make_prefix(parent: str) -> Path:
    prefix = Path(tempfile.mkdtemp(prefix="prober.", dir=parent)).absolute()
    # Workers under a `user` of the conf's own must reach their files, but need not list them.
    prefix.chmod(0o711)
    (prefix / "logs").mkdir()
    (prefix / "conf").mkdir()
    return prefix


def remove_prefix(prefix: Path) -> None:
    """Scenarios lock folders to make nginx fail, and only root could delete those as they are."""
    for parent, folders, _ in os.walk(prefix):
        for folder in (Path(parent, name) for name in folders):
            with suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(0o700)
    shutil.rmtree(prefix, ignore_errors=True)
