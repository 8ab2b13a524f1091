"""Copies out of a running container what it takes to boot its nginx on this machine. The container is only read.

A confined server cannot look through /proc/PID/root, and must not be able to: the container's files are writable there.
"""

from __future__ import annotations

import filecmp
import os
import re
import shutil
import stat
import struct
from collections import deque
from contextlib import suppress
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from proberlib.conf import named_files
from proberlib.conf.links import followed, listed, matching, under
from proberlib.conf.reader import read_conf
from proberlib.conf.syntax import read_text
from proberlib.conf.tree import Conf
from proberlib.errors import ProberError
from proberlib.probe.launch import Started

# For each folder that the conf names.
_MOST_ENTRIES = 10_000
_MOST_BYTES = 128 << 20
# A server with a thousand sites must not fill the disk, so past this total each further folder gets little.
_PLENTY, _LITTLE = 512 << 20, 1 << 20
_NEVER_COPIED = ("/proc", "/sys", "/dev")
# As a prefix, these hold far more than nginx's own files.
_TOO_WIDE = ("/usr", "/usr/local", "/opt", "/var", "/root", "/home", "/tmp")
_LIBRARIES = ".libraries"
_LUA_PATTERN = re.compile(rb"(?<![\w./?-])(?:/[\w.+-]+)+/\?[\w/]*\.(?:lua|ljbc|so)(?=[;\0])")
# Where a segment's header has these two.
_OFFSET_IN_FILE, _SIZE_IN_FILE = 8, 32


def is_in_one(master: int, started: Started) -> bool:
    """A service that only has a private /tmp sees the same files as we do."""
    root = Path(f"/proc/{master}/root")
    for path in Path("/"), started.conf, started.binary, started.prefix:
        theirs = under(root, followed(path, root))
        if os.path.exists(theirs) and not (os.path.exists(path) and os.path.samefile(path, theirs)):
            return True
    return False


class ContainerCopy:
    """Each file gets the path under `folder` that it has in the container."""

    def __init__(self, master: int, started: Started, folder: Path) -> None:
        self._root = Path(f"/proc/{master}/root")
        self._started = started
        self._folder = folder
        self._done: set[Path] = set()
        """The files that were copied."""
        self._tops: set[Path] = set()
        self._total = 0
        self.cut_short: list[Path] = []
        """The files and folders that were too large to be copied whole."""
        self.texts: dict[Path, str] = {}
        self.has_other_libc = False
        conf = self._read_conf()
        self.binary = self._copy_program()
        self.variables = {"LD_LIBRARY_PATH": str(folder / _LIBRARIES), **self._copy_lua_libraries()}
        self._copy_what_is_named(conf)
        self.cwd = under(folder, started.cwd)
        self.cwd.mkdir(parents=True, exist_ok=True)
        if not os.path.exists(self._root):
            raise ProberError(f"process {master} ended while its files were being copied")
        # Workers may run as another user. The folder around the copy keeps all others out.
        for parent, _, _ in os.walk(folder):
            os.chmod(parent, 0o755)

    def _source(self, path: Path) -> Path:
        return under(self._root, followed(path, self._root))

    def _read_conf(self) -> Conf:
        def find(pattern: str) -> list[Path]:
            found = matching(self._started.conf.parent, Path(pattern), names_in, is_file)
            return [Path(os.path.normpath(path)) for path in found]

        def names_in(folder: Path) -> list[str]:
            return listed(self._source(folder))

        def is_file(path: Path) -> bool:
            return os.path.isfile(self._source(path))

        def read(path: Path) -> str:
            self.texts[path] = read_text(self._source(path))
            return self.texts[path]

        return read_conf(self._started.conf, find=find, read=read)

    def _copy_what_is_named(self, conf: Conf) -> None:
        def copy(path: Path, is_surely_a_file: bool) -> Path:
            if is_surely_a_file or os.path.isfile(self._source(path)):
                self._copy(path)
            return path

        self._copy(self._started.conf.parent)
        named_files.lead_paths(conf, copy)
        tops = [self._started.prefix, self._started.cwd]
        for name in sorted({"html", *named_files.relative_names(conf)}):
            self._copy(self._started.prefix / name)
        if named_files.runs_code(conf):
            for top in tops:
                if str(top) not in _TOO_WIDE:
                    self._copy(top)

    def _copy(self, top: Path) -> None:
        """The files nearest the top come first. A link is replaced by what it leads to."""
        top = Path(os.path.normpath(top))
        if top in self._tops:
            return
        self._tops.add(top)
        waiting, entries, size = deque([top]), 0, 0
        most_bytes = _MOST_BYTES if self._total < _PLENTY else _LITTLE
        while waiting and top.name:
            path = waiting.popleft()
            real = followed(path, self._root)
            if path in self._done or any(map(real.is_relative_to, _NEVER_COPIED)):
                continue
            # What we cannot read, or what has just gone, is missing from the copy as it would be from any.
            with suppress(OSError):
                status = under(self._root, real).lstat()
                entries += 1
                if entries > _MOST_ENTRIES or (stat.S_ISREG(status.st_mode) and size + status.st_size > most_bytes):
                    if top not in self.cut_short:
                        self.cut_short.append(top)
                    if entries > _MOST_ENTRIES:
                        return
                elif stat.S_ISREG(status.st_mode):
                    size += status.st_size
                    self._total += status.st_size
                    self._copy_file(path)
                elif stat.S_ISDIR(status.st_mode) and real not in path.parents:
                    under(self._folder, path).mkdir(parents=True, exist_ok=True)
                    waiting += [path / name for name in sorted(listed(under(self._root, real)))]

    def _copy_file(self, path: Path) -> Path:
        # No `..` may lead out of our folder.
        path = Path(os.path.normpath("/" / path))
        copy = under(self._folder, path)
        if path not in self._done:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._source(path), copy)
            copy.chmod(0o755)
            self._done.add(path)
        return copy

    def _copy_program(self) -> Path:
        """With its own C library and loader, since the container may be of another distribution."""
        libraries = self._folder / _LIBRARIES
        libraries.mkdir(parents=True)
        for path in self._started.libraries:
            with suppress(OSError, ELFError):
                copy = self._copy_file(path)
                for name in {path.name, _soname(copy) or path.name}:
                    if not (libraries / name).exists():
                        os.link(copy, libraries / name)
        try:
            binary = self._copy_file(self._started.binary)
            self._use_own_loader(binary)
        except OSError as error:
            raise ProberError(f"cannot copy {self._started.binary} from the container: {error.strerror}") from None
        return binary

    def _use_own_loader(self, binary: Path) -> None:
        """The kernel reads the loader's path from the file, so a new one can go at the end, where it moves nothing."""
        with binary.open("r+b") as file:
            elf = ELFFile(file)
            for number, segment in enumerate(list(elf.iter_segments())):
                if segment["p_type"] == "PT_INTERP":
                    named = Path(os.fsdecode(segment.data().rstrip(b"\0")))
                    copy = self._copy_file(named)
                    self.has_other_libc = not (named.is_file() and filecmp.cmp(named, copy, shallow=False))
                    loader = bytes(copy) + b"\0"
                    end = file.seek(0, os.SEEK_END)
                    file.write(loader)
                    header = elf["e_phoff"] + number * elf["e_phentsize"]
                    for offset, value in (_OFFSET_IN_FILE, end), (_SIZE_IN_FILE, len(loader)):
                        file.seek(header + offset)
                        file.write(struct.pack("Q", value))

    def _copy_lua_libraries(self) -> dict[str, str]:
        """Lua's default folders are compiled into nginx and LuaJIT. Return the variables that lead to the copies."""
        started = self._started
        programs = [started.binary, *(path for path in started.libraries if "lua" in path.name)]
        given = [started.variables.get(name, "") for name in ("LUA_PATH", "LUA_CPATH")]
        texts = [os.fsencode(f"{';'.join(given)};")]
        texts += [under(self._folder, path).read_bytes() for path in programs if path in self._done]
        found: dict[str, list[str]] = {"LUA_PATH": ["./?.lua"], "LUA_CPATH": ["./?.so"]}
        for pattern in dict.fromkeys(os.fsdecode(one) for text in texts for one in _LUA_PATTERN.findall(text)):
            self._copy(Path(pattern.partition("?")[0]))
            found["LUA_CPATH" if pattern.endswith(".so") else "LUA_PATH"].append(f"{self._folder}{pattern}")
        return {name: ";".join(patterns) for name, patterns in found.items()}


def _soname(library: Path) -> str | None:
    """The name by which programs ask for it, such as libz.so.1 for the file libz.so.1.2.13."""
    with library.open("rb") as file:
        for segment in ELFFile(file).iter_segments("PT_DYNAMIC"):
            assert isinstance(segment, DynamicSegment)
            for tag in segment.iter_tags("DT_SONAME"):
                return Path(vars(tag)["soname"]).name
    return None
