"""The folder that one nginx runs in."""

from __future__ import annotations

import tempfile
from pathlib import Path


def make_prefix(parent: str) -> Path:
    prefix = Path(tempfile.mkdtemp(prefix="prober.", dir=parent)).absolute()
    # Workers under a `user` of the conf's own must reach their files, but need not list them.
    prefix.chmod(0o711)
    (prefix / "logs").mkdir()
    (prefix / "conf").mkdir()
    return prefix
