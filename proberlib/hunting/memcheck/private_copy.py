"""A copy of the user's nginx whose pools hide nothing, in a temporary folder that also takes the checker's reports."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import psutil
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from proberlib.conf.tree import Conf
from proberlib.hunting.memcheck.pool_patch import UnknownBuild, with_separate_blocks
from proberlib.probe import procfs, symbols
from proberlib.process.supervisor import Supervisor
from proberlib.server.binary import file_holds
from proberlib.server.boot import make_prefix
from proberlib.server.spec import ServerSpec
from proberlib.waiting import wait_until

_WRAPPER_SECONDS = 10


class Launch(NamedTuple):
    """How nginx's own binary is started. Users may name a script that does so."""

    binary: Path
    arguments: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()


class PrivateCopy:
    """It lasts as long as the supervisor's `with` block. Raises ProberError."""

    def __init__(self, spec: ServerSpec, supervisor: Supervisor) -> None:
        self.launch = launch_of(spec)
        code = _changed_code(str(self.launch.binary))
        self._folder = make_prefix(supervisor, is_private=spec.confinement is not None)
        self.originals: dict[str, Path] = {}
        """For the real path of each file that was copied."""
        self.path = self._write(self.launch.binary, code)
        self._servers = 0

    def _write(self, original: Path, code: bytes) -> Path:
        """The checker is not to read its debug information. We name the frames, and do so from the original."""
        head, name, tail = code.rpartition(b".debug_info\0")
        copy = self._folder / original.name
        copy.write_bytes(head + name.replace(b"debug", b"muted") + tail)
        copy.chmod(0o755)
        self.originals[os.path.realpath(copy)] = original
        return copy

    def mute_clangs_modules(self, conf: Conf) -> None:
        """An edit for a server under valgrind, which before version 3.20 gives up on the DWARF 5 that clang writes."""
        for directive in conf.children("load_module"):
            module = Path(directive.first)
            if module.is_absolute() and module.is_file() and file_holds(module, b".debug_str_offsets"):
                if module not in self.originals.values():
                    self._write(module, module.read_bytes())
                directive.replace(str(self._folder / module.name), why="valgrind cannot read its debug information")

    def new_report_folder(self) -> Path:
        """Workers may run as another user."""
        self._servers += 1
        folder = self._folder / "logs" / str(self._servers)
        folder.mkdir()
        folder.chmod(0o1777)
        return folder

    def in_place_of_nginx(self, spec: ServerSpec, checker: list[str]) -> ServerSpec:
        """`checker` is the command under which it runs, if any."""
        variables = {**spec.context.env, **dict(self.launch.variables)}
        libraries = [variables.get("LD_LIBRARY_PATH", ""), *_folders_beside(str(self.launch.binary))]
        if any(libraries):
            variables["LD_LIBRARY_PATH"] = ":".join(filter(None, libraries))
        return replace(
            spec,
            stand_in=[*checker, str(self.path), *self.launch.arguments],
            wrapper=(),
            line_counter=None,
            context=replace(spec.context, env=variables),
            confinement=spec.confinement and replace(spec.confinement, own=[*spec.confinement.own, self._folder]),
        )


@symbols.cached_per_build
def _changed_code(path: str) -> bytes:
    return with_separate_blocks(Path(path).read_bytes())


@symbols.cached_per_build
def _folders_beside(path: str) -> list[str]:
    """Those of its library path that are relative to the binary, and which a copy would therefore miss."""
    folders: list[str] = []
    with open(path, "rb") as file:
        for segment in ELFFile(file).iter_segments("PT_DYNAMIC"):
            assert isinstance(segment, DynamicSegment)
            for tag in segment.iter_tags():
                folders += (vars(tag).get("rpath") or vars(tag).get("runpath") or "").split(":")
    origin = os.path.dirname(path)
    return [one.replace("${ORIGIN}", origin).replace("$ORIGIN", origin) for one in folders if "ORIGIN" in one]


def launch_of(spec: ServerSpec) -> Launch:
    """Raises ProberError."""
    with spec.nginx.path.open("rb") as file:
        if file.read(2) != b"#!":
            return Launch(spec.nginx.path.resolve())
    return _launch_by_script(spec.nginx.path, tuple(spec.context.env.items()))


@lru_cache(maxsize=1)
def _launch_by_script(script: Path, variables: tuple[tuple[str, str], ...]) -> Launch:
    """The script is asked to test a conf that is a pipe. nginx waits for ever to open that, and we look at it then."""
    with Supervisor() as supervisor:
        pipe = supervisor.make_folder("prober") / "nginx.conf"
        os.mkfifo(pipe)
        ours = ["-t", "-c", str(pipe)]
        job = supervisor.start([str(script), *ours], phase="config test", env=dict(variables))
        launch = wait_until(lambda: _launch_below(job.pid, ours, dict(variables)), _WRAPPER_SECONDS)
    if not launch:
        raise UnknownBuild("which is a script that we cannot see through; name the binary itself (--nginx)")
    return launch


def _launch_below(pid: int, ours: list[str], given: Mapping[str, str]) -> Launch | None:
    with suppress(psutil.Error, procfs.Gone, OSError):
        script = psutil.Process(pid)
        for process in (script, *script.children(recursive=True)):
            binary = process.exe()
            if symbols.exported(binary, ("ngx_cycle",)) and set(ours) <= set(words := process.cmdline()):
                pairs = procfs.environment(process.pid).items()
                added = tuple((name, value) for name, value in pairs if given.get(name) != value)
                return Launch(Path(binary), tuple(word for word in words[1:] if word not in ours), added)
    return None
