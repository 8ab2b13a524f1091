"""Deleting a temporary folder. The caller does it, or the supervisor if the caller was killed."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress


def remove_folder(folder: str) -> None:
    """Scenarios lock folders to make nginx fail, and only root could delete those without unlocking them."""
    _unlock(folder)
    for parent, names, _ in os.walk(folder):
        for name in names:
            _unlock(os.path.join(parent, name))
    shutil.rmtree(folder, ignore_errors=True)


def _unlock(folder: str) -> None:
    with suppress(OSError):
        if not os.path.islink(folder):
            os.chmod(folder, 0o700)
