"""What the user asks of a hunt, whichever server and workloads it has."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from proberlib.errors import UsageError
from proberlib.hunting.sampler import check_gauges
from proberlib.hunting.schedule import QUIET_OPS, SETTLE_OPS
from proberlib.probe.snapshot import Detail

MAX_SECONDS = 60


class SiteClaims:
    """Says whether a fault site is still untried in this hunt, and marks it. Processes share a folder."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._claimed: set[str] = set()

    def __call__(self, site: str) -> bool:
        if site in self._claimed:
            return False
        self._claimed.add(site)
        try:
            if self._folder:
                (self._folder / site).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


@dataclass(frozen=True)
class HuntOptions:
    """Each field but the last two is the flag of the same name."""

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
    claim_site: SiteClaims | None = None
    command: str = ""
    """What runs this hunt again, once operations are added. Empty for a hunt from Python."""

    def __post_init__(self) -> None:
        if not (self.ops >= 1 and self.settle >= 1 and self.max_seconds > 0):
            raise UsageError("ops, settle and max_seconds must all be above 0")
        check_gauges(self.ignore)

    @property
    def detail(self) -> Detail:
        return "contents" if self.show_contents else "inventory"
