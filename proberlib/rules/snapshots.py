"""The snapshots of a run, and which of them may be subtracted from which."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from proberlib.errors import CheckFailed
from proberlib.oracles.growth import require_same_workers
from proberlib.probe import gauges, procfs
from proberlib.probe.in_worker import ProbeSource
from proberlib.probe.snapshot import NoSnapshot, ProcessSnapshot, Snapshot, Source
from proberlib.rules import strict_json
from proberlib.rules.model import Comparison
from proberlib.traffic.request import Response

# nginx passes the listening socket on after 16 accepts, so this reaches each of 32 workers.
MAX_ASKS_FOR_ONE_WORKER = 512


class StrictProbeSource(ProbeSource):
    """A rule must not be judged on a document that can be read in two ways, as with a repeated key."""

    def ask(self) -> tuple[Response, ProcessSnapshot]:
        response, answer = super().ask()
        try:
            strict_json.read(response.body)
        except ValueError as error:
            raise NoSnapshot(f"the probe document is refused: {error}") from None
        return response, answer


def paths_of(comparisons: Iterable[Comparison]) -> list[str]:
    return gauges.spelled_out(comparison.path for comparison in comparisons)


def pids_of(snapshot: Snapshot) -> set[int]:
    return {worker.pid for worker in snapshot.workers}


def comparable(
    source: Source, before: Snapshot, after: Snapshot, paths: list[str], *, may_be_replaced: bool
) -> tuple[Snapshot, Snapshot]:
    """Two snapshots of the same workers, or of successors where a rule allows that. Raises CheckFailed."""
    if pids_of(before) != pids_of(after) and before.master is None:
        after = _ask_for_worker(source, before.answering.pid, paths) or after
    old, new = pids_of(before), pids_of(after)
    if old <= new or new <= old:
        # A worker that was still starting, or about to retire, is in one snapshot only.
        return _only(before, new), _only(after, old)
    if not may_be_replaced:
        require_same_workers(before, after)
    return before, after


def _only(snapshot: Snapshot, pids: set[int]) -> Snapshot:
    return Snapshot(worker for worker in snapshot.workers if worker.pid in pids)


def _ask_for_worker(source: Source, pid: int, paths: list[str]) -> Snapshot | None:
    """Probe until the worker `pid` answers, since any worker may accept a probe. None if it no longer serves."""
    for _ in range(MAX_ASKS_FOR_ONE_WORKER):
        snapshot = source.snapshot(paths, "inventory")
        if snapshot.answering.pid == pid:
            return snapshot
        # A server in a container has pids that mean nothing here, and can only be asked.
        if _serves(snapshot.answering.pid) and not _serves(pid):
            return None
    if _serves(pid):
        raise CheckFailed(f"worker {pid} is alive, but others answered {MAX_ASKS_FOR_ONE_WORKER} probes in a row")
    return None


def _serves(pid: int) -> bool:
    with suppress(procfs.Gone, PermissionError):
        return procfs.role_by_title(pid) == "worker"
    return False
