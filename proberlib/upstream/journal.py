"""What the fake upstream saw and did. Drivers grep the file while it grows, so spacing and key order are fixed."""

from __future__ import annotations

import json
from collections import Counter, deque
from itertools import islice
from typing import Any, TextIO

KEPT_EVENTS = 10_000
_KEPT_ARGUMENTS = 32
_KEPT_ARGUMENT_BYTES = 512


class Journal:
    """Every event is counted, and written to `file` if there is one. Only the latest stay in memory."""

    def __init__(self, file: TextIO | None = None) -> None:
        self._latest: deque[dict[str, Any]] = deque(maxlen=KEPT_EVENTS)
        self.counts: Counter[str] = Counter()
        self.faults_applied = 0
        self._file = file

    def record(self, ev: str, **keys: object) -> None:
        event = {"ev": ev, **keys}
        self._latest.append(event)
        self.counts[ev] += 1
        if keys.get("applied"):
            self.faults_applied += 1
        if self._file:
            self._file.write(json.dumps(event, separators=(",", ":")) + "\n")
            self._file.flush()

    def since(self, skipped: int) -> list[dict[str, Any]]:
        return list(islice(reversed(self._latest), self.counts.total() - skipped))[::-1]


def clipped(arguments: list[bytes]) -> list[str]:
    return [word[:_KEPT_ARGUMENT_BYTES].decode(errors="backslashreplace") for word in arguments[:_KEPT_ARGUMENTS]]
