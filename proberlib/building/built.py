"""What we built, and from which folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from proberlib.errors import ProberError


@dataclass(frozen=True)
class Built:
    folder: Path
    """The real path of the module's folder. The debug information names the files in it."""
    modules: Sequence[Path]
    """Its own .so files, in load order. Empty for a static build."""
    nginx: Path | None = None
    """For a static build, the nginx that holds the module."""
    is_helper: bool = False
    """Whether it was built only because another module needs it, as NDK is."""


def origin_of(path: Path | str) -> Built | None:
    """The build that made this .so or this nginx. None if it is not ours."""
    return None


def with_asan(built: Built) -> Built:
    """The same build with AddressSanitizer. Raises ProberError if that is not possible."""
    raise ProberError(f"{built.folder} cannot be built with AddressSanitizer")
