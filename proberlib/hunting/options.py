"""What the user asks of a hunt, whichever server and workloads it has."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from proberlib.errors import UsageError
from proberlib.hunting.measure.sampler import check_gauges
from proberlib.hunting.schedule import QUIET_OPS, SETTLE_OPS
from proberlib.probe.snapshot import Detail
from proberlib.verdict.findings import Incident

MAX_SECONDS = 60
TRACING_IS_OFF = "tracing is turned off (--no-trace)"
# Besides the gauges, --ignore takes these names.
SCRIPT_ERRORS, REFUSED_WRITES, MISSING_FILES = "script_errors", "refused_writes", "missing_files"
NOT_GAUGES = (SCRIPT_ERRORS, REFUSED_WRITES, MISSING_FILES, Incident.MISSING_LOCK.value, Incident.BLOCKING_CALL.value)


@dataclass(frozen=True)
class HuntOptions:
    """Each field up to `jobs` is the flag of the same name."""

    ops: int = QUIET_OPS
    settle: int = SETTLE_OPS
    max_seconds: float = MAX_SECONDS
    ignore: Collection[str] = ()
    expect_status: Collection[int] = ()
    show_contents: bool = False
    accept: Collection[str] = ()
    no_trace: bool = False
    fail_in: Collection[str] = ()
    fail_at: str | None = None
    shape: Collection[str] = ()
    jobs: int | None = None
    named: Collection[str] = ()
    """The operations that the user asked for by name. One of these that cannot run leaves the hunt with no verdict."""
    uses_valgrind: bool = False
    """The user asked for `memcheck` with that tool, even where ASan is at hand."""
    is_sample: bool = False
    """This block is one of the few of a suite that also get what takes too long for all."""
    has_caches: bool = False
    """Earlier trials have shown that plain requests fill some."""
    are_plain_requests_clean: bool = False
    """Earlier trials have acquitted them, and with them the full TLS handshake."""
    tried_call_sites: TriedCallSites | None = None
    command: str = ""
    """What runs this hunt again, once operations are added. Empty for a hunt from Python."""

    def __post_init__(self) -> None:
        if not (self.ops >= 1 and self.settle >= 1 and self.max_seconds > 0):
            raise UsageError("ops, settle and max_seconds must all be above 0")
        check_gauges([name for name in self.ignore if name not in NOT_GAUGES])

    @property
    def detail(self) -> Detail:
        return "contents" if self.show_contents else "inventory"


class TriedCallSites:
    """The ids of those that some trial of this hunt has tried to the end. Processes share them through a folder."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._ids: set[str] = set()

    def __contains__(self, site_id: str) -> bool:
        return site_id in self._ids or (self._folder is not None and (self._folder / site_id).exists())

    def add(self, site_id: str) -> None:
        self._ids.add(site_id)
        if self._folder:
            (self._folder / site_id).touch()
