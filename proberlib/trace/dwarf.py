"""Finds and opens the DWARF of an object, however it was packed.

It may be in the object, or in a separate debug file. Its sections may be compressed with zlib or zstd. `dwz -m`, which
distributions run on their debug packages, moves what several files have in common to one more file: the supplement.
"""

from __future__ import annotations

import os
import zlib
from pathlib import Path

from proberlib.probe import symbols
from proberlib.probe.elf import Elf, open_elf
from proberlib.trace.dwarf_entries import SECTIONS, DebugInfo

DEBUG_ROOT = Path("/usr/lib/debug")
# What is raised for a file that cannot be read, and for DWARF that is damaged or newer than we know.
BAD_DWARF = (OSError, LookupError, ValueError, OverflowError, RecursionError)


def _build_id(elf: Elf) -> bytes:
    return elf.contents(".note.gnu.build-id")[16:]


def _has_units(elf: Elf) -> bool:
    return ".debug_info" in elf.sections


def _standard_link(elf: Elf) -> tuple[bytes, bytes]:
    """The name and checksum in .debug_sup. They follow a version and a flag, and the checksum its own length."""
    name, _, checksum = elf.contents(".debug_sup")[3:].partition(b"\0")
    return name, checksum[1:]


def _sections(elf: Elf) -> dict[str, bytes]:
    return {name: elf.contents(f".debug_{name}") for name in SECTIONS}


def _by_build_id(build_id: bytes) -> Path:
    return DEBUG_ROOT / ".build-id" / build_id[:1].hex() / f"{build_id[1:].hex()}.debug"


@symbols.cached_per_build
def _debug_file(path: str) -> str:
    with open_elf(path) as elf:
        if _has_units(elf):
            return path
        build_id = _build_id(elf)
        linked = elf.contents(".gnu_debuglink")
    if build_id and _by_build_id(build_id).is_file():
        return str(_by_build_id(build_id))
    folder = Path(path).absolute().parent
    name = os.fsdecode(linked.partition(b"\0")[0])
    for candidate in (folder / name, folder / ".debug" / name, DEBUG_ROOT / folder.relative_to("/") / name):
        # A debug file left from an earlier build would name the wrong lines.
        if candidate.is_file() and zlib.crc32(candidate.read_bytes()).to_bytes(4, "little") == linked[-4:]:
            return str(candidate)
    return path


def debug_file(path: str) -> str:
    """The file with the object's DWARF and its full symbol table. Failing any other, the object itself."""
    try:
        return _debug_file(path)
    except OSError:
        return path


def has_lines(path: str) -> bool:
    with open_elf(debug_file(path)) as elf:
        return _has_units(elf)


@symbols.cached_per_build
def dwarf_of(path: str) -> DebugInfo:
    """That of the object or of its debug file. It has no units if there is none. Raises one of BAD_DWARF."""
    path = debug_file(path)
    with open_elf(path) as elf:
        return DebugInfo(_sections(elf), _supplement(elf, Path(path).resolve().parent))


def _supplement(elf: Elf, folder: Path) -> DebugInfo | None:
    """None if there is none, or it is not installed. Lines can be read without it, but not every name."""
    name, _, identity = elf.contents(".gnu_debugaltlink").partition(b"\0")
    if not name:
        name, identity = _standard_link(elf)
    if not name:
        return None
    for candidate in (folder / os.fsdecode(name), _by_build_id(identity)):
        if not candidate.is_file():
            continue
        with open_elf(str(candidate)) as supplement:
            # A supplement from another build would give the wrong names.
            if identity in (_build_id(supplement), _standard_link(supplement)[1]):
                return DebugInfo(_sections(supplement))
    return None
