"""Gives a checker's frames the names and lines that the tracer would give them, so that both agree on a cause."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from proberlib.hunting.built_in import as_of_module, name_of_module_in
from proberlib.hunting.memcheck.complaints import GivenFrame
from proberlib.probe import procfs
from proberlib.probe.image import image_of
from proberlib.trace.frames import describe
from proberlib.trace.objects import Object, Objects
from proberlib.trace.stack import Frame, Stack
from proberlib.trace.unwind import Place

GENERATED_CODE = "generated code"


class Namer:
    """`binary` is nginx's own. `originals` leads from the real path of a copy that runs to the file that it is of."""

    def __init__(self, binary: Path, originals: Mapping[str, Path]) -> None:
        self._binary = os.path.realpath(binary)
        self._originals = originals
        self._objects: Objects | None = None
        self._built_in_module = name_of_module_in(binary)

    def learn_addresses(self, master: int) -> None:
        """A worker has its code where the master has. If that has died, the checker's own names must do."""
        with suppress(procfs.Gone, OSError):
            self._objects = Objects(master)

    def stack(self, codes: Sequence[GivenFrame]) -> Stack:
        frames: list[Frame] = []
        # Only a whole run of places lets `describe` drop the frames beyond `main`.
        for is_known, run in groupby(((code, self._place(code)) for code in codes), lambda pair: bool(pair[1])):
            if is_known:
                frames += describe([place for _, place in run if place])
            else:
                frames += [self._as_given(code) for code, _ in run]
        return tuple(as_of_module(frame, self._built_in_module) for frame in frames)

    def _place(self, code: GivenFrame) -> Place | None:
        if code.path and code.address_in_file is not None and os.path.isfile(code.path):
            holder = self._object(code.path)
            # Only a program can have a fixed address.
            first = image_of(holder.path).first_address if holder.is_executable else 0
            return Place(holder, code.address_in_file - first)
        mapped = self._objects and self._objects.at(code.address)
        # valgrind's stand-ins for the C library's functions have names that only valgrind can read.
        if not mapped or mapped.name.startswith("vgpreload"):
            return None
        return Place(self._object(mapped.path), code.address - mapped.start)

    def _object(self, path: str) -> Object:
        real = os.path.realpath(self._originals.get(os.path.realpath(path), path))
        return Object(real, 0, is_executable=real == self._binary)

    def _as_given(self, code: GivenFrame) -> Frame:
        if not code.path:
            return Frame(GENERATED_CODE, 0, code.function, code.file, code.line)
        holder = self._object(code.path)
        if holder.kind == "library":
            return Frame(holder.name, 0, code.function)
        return Frame(holder.name, 0, code.function, code.file, code.line, object_kind=holder.kind)
