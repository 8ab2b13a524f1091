"""Whether a trial has marked its server, so that the next one needs a fresh server. It touches no server itself."""

from __future__ import annotations

from collections.abc import Sequence

from proberlib.verdict.causes import Sighting, unexplained
from proberlib.verdict.doubts import DoubtKind
from proberlib.verdict.findings import Key
from proberlib.verdict.observations import Observation

_HEAP_BYTES = Key("worker", "heap_bytes")
_HEAP_KEYS = (Key("worker", "heap_chunks"), _HEAP_BYTES)


def has_marked_the_server(seen: Observation) -> bool:
    return bool(seen.findings) or _has_marked_it_otherwise(seen)


def _has_marked_it_otherwise(seen: Observation) -> bool:
    has_doubts = any(doubt.kind is not DoubtKind.UNEXERCISED for doubt in seen.doubts)
    return has_doubts or bool(seen.sites and seen.sites.tried)


def bytes_lost_as_usual(seen: Observation, earlier: Sequence[Sighting]) -> int | None:
    """What the workers' heaps gained, if the trial only lost blocks at a line where a plain GET loses them.

    Nothing points to such blocks, so they cannot sway a later trial. None if the trial may have left anything else.
    """
    if _has_marked_it_otherwise(seen) or _HEAP_BYTES not in seen.series:
        return None
    if any(finding.key not in _HEAP_KEYS for finding in seen.findings) or unexplained(seen.findings, seen.sightings):
        return None
    usual = {sighting.signature for sighting in (*earlier, *seen.sightings) if _loses_blocks_on_get(sighting)}
    if not seen.sightings or any(sighting.signature not in usual for sighting in seen.sightings):
        return None
    (_, first), *_, (_, last) = seen.series[_HEAP_BYTES]
    return last - first


def _loses_blocks_on_get(sighting: Sighting) -> bool:
    for finding in sighting.findings:
        if finding.operation == "get" and finding.fate and finding.fate.is_lost:
            return sighting.is_source_of(finding.fate)
    return False
