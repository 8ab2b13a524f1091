"""The modules that are installed already, and what they offer to others."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from proberlib.probe import symbols


def installed_modules(folders: Iterable[Path]) -> list[Path]:
    return [module for folder in folders for module in sorted(folder.glob("*.so"))]


def exporter_of(symbol: str, modules: Iterable[Path]) -> Path | None:
    return next((module for module in modules if symbols.exported(str(module), (symbol,))), None)
