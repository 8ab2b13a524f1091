"""The doubts that a trial of any operation can have, each with its cure."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from proberlib.hunting.options import REFUSED_WRITES, SCRIPT_ERRORS, HuntOptions
from proberlib.probe.evidence import counted
from proberlib.server.confining import refused_folders
from proberlib.server.target import Target
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Incident
from proberlib.verdict.observations import Settled
from proberlib.verdict.wording import few

_LEAST_FREE_BYTES = 64 << 10
_IF_MEANT = f"mend it or, if that is meant, --ignore {SCRIPT_ERRORS}"


def cut_short(incident: Incident, ops: int) -> Doubt:
    text = f"{incident.words}, which ended the measuring after {counted(ops, 'operation')}"
    return Doubt(DoubtKind.CUT_SHORT, f"{text}; accepting that cannot show that nothing else is wrong")


def script_error_at_startup(said: str) -> Doubt:
    text = f"a script failed at start-up or in a background job, so the code that needs it never ran; {_IF_MEANT}"
    return Doubt(DoubtKind.STARTUP_ERROR, text, said)


def script_errors(said: str) -> Doubt:
    text = f"a script failed in most operations, so its code after the error never ran; {_IF_MEANT}"
    return Doubt(DoubtKind.SCRIPT_ERROR, text, said)


def growth_until_errors(settled: Sequence[Settled], said: str) -> Doubt:
    grown = ", ".join(" ".join(one.key) for one in settled)
    text = f"{grown} grew until most operations began to log an error, so a limit may be all that stopped a leak"
    return Doubt(DoubtKind.MISSED, f"{text}; raise that limit", said)


def of_the_surroundings(server: Target, options: HuntOptions) -> list[Doubt]:
    """What kept the server from working as it would elsewhere, whatever the operation."""
    if not server.prefix:
        return []
    found = full_disk(server.prefix)
    if REFUSED_WRITES not in options.ignore and (folders := refused_folders(Path(server.prefix))):
        text = (
            f"the confinement refused a write in {few(folders)}, so the code after it may never have run; if it may"
            f" really change, pass --allow-write or, if the write does not matter, --ignore {REFUSED_WRITES}"
        )
        found.append(Doubt(DoubtKind.WRITE_REFUSED, text))
    return found


def full_disk(folder: str | os.PathLike[str]) -> list[Doubt]:
    """nginx then loses its log and its temporary files, and with them what a trial would have seen."""
    with suppress(OSError):
        if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
            return [Doubt(DoubtKind.BROKEN, "the disk of the temporary folder is full; make room, or set TMPDIR")]
    return []
