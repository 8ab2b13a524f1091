"""Looks through a scenario's log, which can be huge, for what its exit status does not say."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

from proberlib.scenario.result import skipped_checks

_BLOCK_BYTES = 1 << 20
_MAX_LINE_BYTES = 1000
_MAX_SKIPS = 1000


def _lines(log: BinaryIO, word: bytes, start: bytes) -> Iterator[bytes]:
    """The lines that begin with the regex `start`. Blocks without `word`, in any case, are passed over quickly."""
    log.seek(0)
    while block := log.read(_BLOCK_BYTES) + log.readline(_BLOCK_BYTES):
        if word in block.lower():
            yield from (line[:_MAX_LINE_BYTES] for line in re.findall(rb"\n(%s.*)" % start, b"\n" + block))


def skips(log: BinaryIO) -> tuple[str, ...]:
    lines = islice(_lines(log, b"skip", rb"[ \t]*ok\b(?=.*#)(?i:.*skip)"), _MAX_SKIPS)
    return skipped_checks(io.BytesIO(b"\n".join(lines)))


def doubts_about_a_pass(log: BinaryIO) -> list[str]:
    """The exit status is the verdict, but a driver that forgets to set it should not go unnoticed."""
    for word, start in (b"not ok", rb"not ok\b(?!.*(?<!\\)# *(?i:todo))"), (b"bail out!", rb"Bail out!"):
        if line := next(_lines(log, word, start), None):
            return [f"the driver exited 0 although it printed `{line[:200].decode(errors='replace')}`"]
    if not any(_lines(log, b"ok", rb"[ \t]*(?:not )?ok\b")):
        return ["the driver exited 0 without printing a test line"]
    return []
