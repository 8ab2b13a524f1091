"""The files in nginx's temporary directories, such as `client_body_temp_path`. nginx unlinks its own at once."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator

from proberlib.probe.evidence import EvidenceKind, counted, without_numbers
from proberlib.probe.memory import Memory, Unreadable, require
from proberlib.probe.sections import Process, Reading
from proberlib.probe.snapshot import Item

KINDS = {"temp file": EvidenceKind(lambda item, n: f"{counted(n, 'file')} left behind: {item.label}", shared=True)}


def read(process: Process) -> Reading:
    files: Counter[Item] = Counter()
    for directory, levels in dict(_directories(process.raw_memory, process.cycle.path_array)).items():
        # The server may have another root and working directory than we have.
        base = "root" if os.path.isabs(directory) else "cwd"
        try:
            names = Counter(map(without_numbers, _files(f"/proc/{process.pid}/{base}/{directory}", levels)))
        except PermissionError:
            raise Unreadable(f"{directory} cannot be listed; run as the workers' user or as root") from None
        files.update({Item("temp file", f"{directory}/{name}"): count for name, count in names.items()})
    return Reading({"temp_files": files.total()}, files)


def _directories(memory: Memory, path_array: int) -> Iterator[tuple[str, int]]:
    """Each with its levels of subdirectories. A cache has a manager, and is meant to fill."""
    elements, count = memory.words(path_array, 2)
    require(count <= 65536, "a plausible number of paths")
    for path in memory.words(elements, count):
        length, name, _, *levels, manager = memory.words(path, 7)
        require(length <= 4096, "a plausible path")
        if not manager:
            yield os.fsdecode(memory.read(name, length)), sum(map(bool, levels))


def _files(directory: str, levels: int) -> Iterator[str]:
    try:
        entries = list(os.scandir(directory))
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if levels and entry.name.isdigit() and entry.is_dir():
            yield from _files(entry.path, levels - 1)
        else:
            yield entry.name
