"""The memory of an nginx process as a core file keeps it.

A core holds the pages that the process had written. The others, such as code, are read from the files that it names,
so those must be the same builds that the process ran.
"""

from __future__ import annotations

import os
import struct
from bisect import bisect_right
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from proberlib.errors import UsageError
from proberlib.probe import procfs
from proberlib.probe.memory import PAGE_SIZE, Memory

_PIECE = 1 << 20
_ZEROED = bytes(PAGE_SIZE)
_PRESENT = 0x80
# In the auxiliary vector: the key for the address at which the program starts.
_AT_ENTRY = 9
_READABLE, _WRITABLE, _EXECUTABLE = 4, 2, 1
_SHARED_MEMORY = ("/dev/zero", "/SYSV")


class _Segment(NamedTuple):
    start: int
    end: int
    offset: int
    """Where its first byte lies in the file."""
    stored: int
    """How many of its bytes the file holds."""
    flags: int = _READABLE
    path: str = ""


class CoreMemory(Memory):
    """`root` is a folder under which the process's files lie, if not at their own paths."""

    def __init__(self, path: Path, root: Path | None = None) -> None:
        self._path = path
        self.root = str(root or "").rstrip("/")
        self._segments: list[_Segment] = []
        self._files: list[_Segment] = []
        self._page_states: dict[_Segment, bytes] = {}
        self.pid = self._entry = 0
        try:
            with path.open("rb") as file:
                self._read_headers(ELFFile(file))
        except (ELFError, ConstructError, struct.error):
            raise UsageError(f"{path} is not a whole core file") from None
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        if max(segment.offset + segment.stored for segment in self._segments) > path.stat().st_size:
            raise UsageError(f"{path} was cut short, as when `worker_rlimit_core` is smaller than the worker")
        self._file = os.open(path, os.O_RDONLY)

    def _read_headers(self, elf: ELFFile) -> None:
        if elf["e_type"] != "ET_CORE" or elf.elfclass != 64:
            raise UsageError(f"{self._path} is not the core file of a 64-bit process")
        for segment in elf.iter_segments("PT_LOAD"):
            start, stored = segment["p_vaddr"], segment["p_filesz"]
            end = start + segment["p_memsz"]
            self._segments.append(_Segment(start, end, segment["p_offset"], stored, segment["p_flags"]))
        for segment in elf.iter_segments("PT_NOTE"):
            for note in segment.iter_notes():  # type: ignore[attr-defined]
                if note["n_type"] == "NT_PRPSINFO":
                    self.pid = note["n_desc"]["pr_pid"]
                elif note["n_type"] == "NT_AUXV":
                    self._entry = dict(struct.iter_unpack("QQ", note["n_descdata"])).get(_AT_ENTRY, 0)
                elif note["n_type"] == "NT_FILE":
                    self._files = _mapped_files(note["n_descdata"])
        self._segments.sort()
        if not (self._segments and _at(self._files, self._entry)):
            raise UsageError(f"{self._path} does not list the files that its process had loaded")

    def read_up_to(self, address: int, size: int) -> bytes:
        data = b""
        while len(data) < size and (more := self._read_within_a_mapping(address + len(data), size - len(data))):
            data += more
        return data

    def _read_within_a_mapping(self, address: int, size: int) -> bytes:
        segment = _at(self._segments, address)
        if segment and address < segment.start + segment.stored:
            size = min(size, segment.start + segment.stored - address)
            return os.pread(self._file, size, segment.offset + address - segment.start)
        mapped = _at(self._files, address)
        if mapped is None or not os.path.isfile(self.root + mapped.path):
            return b""
        with open(self.root + mapped.path, "rb") as file:
            return os.pread(file.fileno(), min(size, mapped.end - address), mapped.offset + address - mapped.start)

    def page_states(self, start: int, end: int) -> bytes:
        """A core does not say which pages were resident. Those that hold anything but zeros count."""
        states = bytearray((end - start) // PAGE_SIZE)
        for segment in self._segments:
            first, last = max(start, segment.start), min(end, segment.start + segment.stored)
            if first < last:
                of_segment = self._states_of(segment)[(first - segment.start) // PAGE_SIZE :]
                count, index = (last - first) // PAGE_SIZE, (first - start) // PAGE_SIZE
                states[index : index + count] = of_segment[:count]
        return bytes(states)

    def _states_of(self, segment: _Segment) -> bytes:
        if segment not in self._page_states:
            states = bytearray()
            for done in range(0, segment.stored, _PIECE):
                data = os.pread(self._file, min(_PIECE, segment.stored - done), segment.offset + done)
                for offset in range(0, len(data), PAGE_SIZE):
                    states.append(0 if data.startswith(_ZEROED, offset) else _PRESENT)
            self._page_states[segment] = bytes(states)
        return self._page_states[segment]

    def rest_mark(self) -> int:
        return 0

    def residence(self) -> dict[int, procfs.Residence]:
        return {}

    def knows_itself_as(self, pid: int) -> bool:
        """A core that was taken from outside a container has the host's pid, and nothing leads to the other."""
        return pid > 0

    @cached_property
    def mappings(self) -> list[procfs.Mapping]:
        """A core has no names such as [heap]. gdb also leaves out the mappings of files that were never written."""
        paths = {mapped.start: mapped.path for mapped in self._files}
        found = []
        for start, segment in sorted({one.start: one for one in (*self._files, *self._segments)}.items()):
            path = paths.get(start, "")
            letters = {"r": _READABLE, "w": _WRITABLE, "x": _EXECUTABLE}
            permissions = "".join(letter if segment.flags & bit else "-" for letter, bit in letters.items())
            permissions += "s" if path.startswith(_SHARED_MEMORY) else "p"
            found.append(procfs.Mapping(start, segment.end, permissions, path))
        return found

    def path_to(self, path: str) -> str:
        return self.root + path

    @cached_property
    def executable(self) -> tuple[str, int]:
        program = _at(self._files, self._entry)
        assert program is not None
        path = self.root + program.path.removesuffix(" (deleted)")
        if not self.is_same_build(program.path, path):
            raise UsageError(
                f"{self._path} is a core of {program.path}, and {path} is missing or another build; "
                "give --root a folder that has the files of that machine or container"
            )
        if not self.exports_globals(path):
            raise UsageError(f"{self._path} is a core of {program.path}, which is not an nginx")
        return path, self.file_starts[program.path]

    def other_builds(self) -> list[str]:
        """The libraries and modules of the process that are missing here, or were rebuilt since."""
        libraries = [path for path in self.file_starts if ".so" in os.path.basename(path)]
        return [path for path in libraries if not self.is_same_build(path, self.root + path)]


def _mapped_files(note: bytes) -> list[_Segment]:
    count, unit = struct.unpack_from("QQ", note)
    entries = struct.iter_unpack("QQQ", note[16 : 16 + 24 * count])
    paths = note[16 + 24 * count :].split(b"\0")
    return [
        _Segment(start, end, offset * unit, end - start, path=os.fsdecode(path))
        for (start, end, offset), path in zip(entries, paths, strict=False)
    ]


def _at(segments: list[_Segment], address: int) -> _Segment | None:
    index = bisect_right(segments, address, key=attrgetter("start")) - 1
    if index >= 0 and address < segments[index].end:
        return segments[index]
    return None
