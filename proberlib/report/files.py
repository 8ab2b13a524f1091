"""Writes the report files that the user asked for."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from proberlib.errors import ProberError


def write_reports(texts: Mapping[Path, str]) -> None:
    """Tries every file, then raises a ProberError that names those that failed. Print the verdict first.

    Each is written in place, since the path may be a link, a pipe or /dev/stdout.
    """
    failures = []
    for path, text in texts.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", errors="replace")
        except OSError as error:
            failures.append(f"cannot write {path}: {error.strerror}")
    if failures:
        raise ProberError("; ".join(failures))
