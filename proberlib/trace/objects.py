"""The executable and the shared objects in a process: which one holds an address, and where a name is."""

from __future__ import annotations

import os
from bisect import bisect_right
from contextlib import suppress
from typing import NamedTuple

from proberlib.probe import procfs, symbols
from proberlib.trace.stack import ObjectKind

_C_LIBRARY = ("libc.so", "libc-2.", "libpthread", "ld-musl", "ld-linux")
_OTHER_ALLOCATORS = ("libasan", "libjemalloc", "libtcmalloc", "libmimalloc")


class Object(NamedTuple):
    path: str
    start: int
    is_executable: bool
    is_script: bool = False
    """A chunk of Lua, in which an offset is a line."""

    @property
    def name(self) -> str:
        return os.path.basename(self.path).removesuffix(" (deleted)")

    @property
    def kind(self) -> ObjectKind:
        if self.is_executable:
            return "nginx"
        if self.is_script:
            return "script"
        return "module" if self.addresses("ngx_modules") else "library"

    @property
    def is_c_library(self) -> bool:
        return self.name.startswith(_C_LIBRARY)

    @property
    def has_malloc(self) -> bool:
        return self.name.startswith(_C_LIBRARY + _OTHER_ALLOCATORS)

    def addresses(self, *names: str) -> dict[str, int]:
        """The address of each of the names that it exports. A file that was replaced on disk exports none."""
        try:
            return {name: self.start + offset for name, offset in symbols.exported(self.path, names).items()}
        except OSError:
            return {}


class Objects:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._executable = os.readlink(f"/proc/{pid}/exe")
        self._read()

    def _read(self) -> None:
        self._mappings = procfs.mappings(self._pid)
        self._starts = [mapping.start for mapping in self._mappings]
        lowest = {mapping.path: mapping.start for mapping in reversed(self._mappings)}
        with_code = [m.path for m in self._mappings if "x" in m.permissions and m.path.startswith("/")]
        self.by_path = {path: Object(path, lowest[path], path == self._executable) for path in with_code}

    @property
    def nginx(self) -> Object:
        return self.by_path[self._executable]

    def mapping_at(self, address: int) -> procfs.Mapping | None:
        if found := self._known_mapping_at(address):
            return found
        # A process that has died, or made itself undumpable, keeps the mappings that were last seen.
        with suppress(procfs.Gone, PermissionError):
            self._read()
        return self._known_mapping_at(address)

    def _known_mapping_at(self, address: int) -> procfs.Mapping | None:
        mapping = self._mappings[bisect_right(self._starts, address) - 1]
        return mapping if mapping.start <= address < mapping.end else None

    def is_module_code(self, address: int) -> bool:
        """This is asked of many a word that is no address at all, so the mappings are not read again."""
        mapping = self._known_mapping_at(address)
        holder = self.by_path.get(mapping.path) if mapping and "x" in mapping.permissions else None
        return holder is not None and holder.kind == "module"

    def at(self, address: int) -> Object | None:
        """The object whose code holds the address."""
        mapping = self.mapping_at(address)
        return self.by_path.get(mapping.path) if mapping and "x" in mapping.permissions else None
