"""Decides which object files of an earlier build still hold, by the contents of all that each was compiled from.

nginx's Makefile goes by times, and by lists of headers that authors seldom keep complete.
"""

from __future__ import annotations

import json
import os
import re
from functools import cache
from pathlib import Path

from proberlib.building.cache import digest, file_digest


class ObjectFiles:
    def __init__(self, tree: Path, record: Path) -> None:
        """`tree` is the folder that `make` runs in. `record` has a digest for each object that is whole."""
        self._tree, self._record = tree, record

    def delete_outdated(self) -> None:
        recorded = json.loads(self._record.read_bytes()) if self._record.exists() else {}
        kept = {name: inputs for name, inputs in self._digests().items() if recorded.get(name) == inputs}
        for path in self._all():
            if str(path) not in kept:
                path.unlink()
        self._write(kept)

    def record(self) -> None:
        """Call this only if `make` ended by itself. One that is killed may leave half an object."""
        self._write(self._digests())

    def inputs(self) -> set[Path]:
        """The real path of each file that the compiler read, apart from the system's headers."""
        named = {path for file in self._all() for path in self._inputs_of(file)}
        return {Path(os.path.realpath(path)) for path in named}

    def _all(self) -> list[Path]:
        return list((self._tree / "objs").rglob("*.o"))

    def _digests(self) -> dict[str, str]:
        digest_of = cache(file_digest)
        digests = {}
        for file in self._all():
            if inputs := self._inputs_of(file):
                digests[str(file)] = digest([digest_of(path) for path in (self._tree / "objs" / "Makefile", *inputs)])
        return digests

    def _inputs_of(self, file: Path) -> list[Path]:
        """From the rule for `make` that the compiler wrote beside it."""
        try:
            rule = os.fsdecode(file.with_suffix(".d").read_bytes()).replace("\\\n", " ")
        except OSError:
            return []
        words = re.findall(r"(?:\\.|\S)+", rule.partition(": ")[2])
        return [self._tree / re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]

    def _write(self, digests: dict[str, str]) -> None:
        draft = self._record.with_suffix(".new")
        draft.write_text(json.dumps(digests))
        draft.rename(self._record)
