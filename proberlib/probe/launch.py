"""How a running nginx was started, read from its master's memory. Its title has overwritten what /proc would say."""

from __future__ import annotations

import os
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from proberlib.errors import ProberError
from proberlib.probe import cycle, procfs
from proberlib.probe.memory import Memory, Unreadable, require
from proberlib.probe.sections import denial

_LONGEST_TEXT = 128 << 10
_MOST_VARIABLES = 10_000
_DELETED = " (deleted)"
_OTHERWISE = "Or hunt the output of `nginx -T`."


class Started(NamedTuple):
    """Every path is absolute, and as the process itself sees it."""

    binary: Path
    conf: Path
    prefix: Path
    cwd: Path
    directives: str
    """Those of the option -g."""
    variables: dict[str, str]
    libraries: list[Path]
    """The modules and libraries that the master or a worker has loaded."""
    replaced: list[Path]
    """Those of the binary and the libraries that were replaced or deleted on the disk since."""


def started(master: int) -> Started:
    try:
        with closing(Memory(master)) as memory, procfs.noticing_exit(master):
            return _read(memory)
    except procfs.Gone:
        raise ProberError(f"there is no process {master}") from None
    except PermissionError:
        raise ProberError(f"{denial(master)}. {_OTHERWISE}") from None
    except Unreadable as error:
        raise ProberError(f"cannot learn how process {master} was started: {error}. {_OTHERWISE}") from None


def _read(memory: Memory) -> Started:
    # In the cycle, conf_file is followed by conf_param, conf_prefix and prefix.
    first = cycle.locate(memory).conf_file
    conf, directives, _, prefix = (_text(memory, first + 16 * number) for number in range(4))
    root = os.readlink(f"/proc/{memory.pid}/root")
    cwd = _as_it_sees(os.readlink(f"/proc/{memory.pid}/cwd"), root)
    binary = next(path for path, start in memory.file_starts.items() if start == memory.executable[1])
    code = [binary, *(path for path in _code_files(memory.pid) if path != binary)]
    paths = [_as_it_sees(path, root) for path in code]
    return Started(
        binary=paths[0],
        conf=Path(os.path.normpath(cwd / conf)),
        prefix=Path(os.path.normpath(cwd / prefix)),
        cwd=cwd,
        directives=directives,
        variables=_variables(memory),
        libraries=paths[1:],
        replaced=[path for path, name in zip(paths, code, strict=True) if name.endswith(_DELETED)],
    )


def _as_it_sees(shown: str, root: str) -> Path:
    """After a chroot, /proc puts the process's root before each of its paths."""
    path = Path(shown.removesuffix(_DELETED))
    if path.is_relative_to(root):
        return "/" / path.relative_to(root)
    return path


def _text(memory: Memory, ngx_str: int) -> str:
    length, address = memory.words(ngx_str, 2)
    require(length <= _LONGEST_TEXT, "a plausible length of the paths in ngx_cycle")
    return os.fsdecode(memory.read(address, length)) if length else ""


def _code_files(master: int) -> list[str]:
    """A worker may have loaded a library of Lua's that the master has not."""
    mappings = procfs.mappings(master)
    for worker in procfs.workers_of(master)[:1]:
        try:
            mappings += procfs.mappings(worker)
        except (procfs.Gone, PermissionError):
            continue
    code = [one for one in mappings if "x" in one.permissions and not one.is_anonymous]
    return list(dict.fromkeys(one.path for one in code if one.path.startswith("/")))


def _variables(memory: Memory) -> dict[str, str]:
    variables = {}
    for text in islice(memory.environment(_LONGEST_TEXT), _MOST_VARIABLES):
        name, _, value = os.fsdecode(text).partition("=")
        variables[name] = value
    return variables
