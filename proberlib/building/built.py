"""For those who hold only a file: whether we built it, from which folder, and the same build with ASan."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from proberlib.building.recipe import BuildFailed, Built, read_manifest
from proberlib.settings import Settings

__all__ = ["Built", "origin_of", "with_asan"]


def origin_of(path: Path | str) -> Built | None:
    """The build that made this .so or this nginx. None if it is not ours."""
    real = Path(os.path.realpath(path))
    built = read_manifest(real.parent)
    return built if built and real in built.files else None


def with_asan(built: Built) -> Built:
    """The same build with AddressSanitizer. Raises ProberError if that is not possible."""
    from proberlib.building.builder import Builder
    from proberlib.building.cache import Cache

    builder = Builder(built.recipe.nginx, Settings.from_environment(), Cache.holding(built.files[0]))
    sanitized = builder.compile(replace(built.recipe, has_asan=True))
    # clang leaves its runtime to the program, and a stock nginx has none.
    if any(b"libasan" not in module.read_bytes() for module in sanitized.modules):
        raise BuildFailed("this compiler does not link a module with AddressSanitizer's runtime; set CC=gcc")
    return sanitized
