"""The doubts that a trial of any operation can have, each with its cure."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress

from proberlib.hunting.options import SCRIPT_ERRORS
from proberlib.probe.evidence import counted
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Incident
from proberlib.verdict.observations import Settled

_LEAST_FREE_BYTES = 64 << 10
_IF_MEANT = f"mend it or, if that is meant, --ignore {SCRIPT_ERRORS}"


def cut_short(incident: Incident, ops: int) -> Doubt:
    text = f"{incident.words}, which ended the measuring after {counted(ops, 'operation')}"
    return Doubt(DoubtKind.CUT_SHORT, f"{text}; accepting that cannot show that nothing else is wrong")


def script_error_at_startup(said: str) -> Doubt:
    text = f"a script failed as the worker started, so the code that needs it never ran; {_IF_MEANT}"
    return Doubt(DoubtKind.STARTUP_ERROR, text, said)


def script_errors(said: str) -> Doubt:
    text = f"a script failed in most operations, so its code after the error never ran; {_IF_MEANT}"
    return Doubt(DoubtKind.SCRIPT_ERROR, text, said)


def growth_until_errors(settled: Sequence[Settled], said: str) -> Doubt:
    grown = ", ".join(" ".join(one.key) for one in settled)
    text = f"{grown} grew until most operations began to log an error, so a limit may be all that stopped a leak"
    return Doubt(DoubtKind.MISSED, f"{text}; raise that limit", said)


def full_disk(folder: str | os.PathLike[str] | None) -> list[Doubt]:
    """nginx then loses its log and its temporary files, and with them what a trial would have seen."""
    with suppress(OSError):
        if folder and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
            return [Doubt(DoubtKind.BROKEN, "the disk of the temporary folder is full; make room, or set TMPDIR")]
    return []
