"""Traces what goes wrong within one request: it is stuck, its reply is broken, or its memory keeps growing."""

from __future__ import annotations

from collections import Counter
from functools import partial

from proberlib.hunting.explain.traced_run import TracedRun
from proberlib.hunting.operations.base import Operation
from proberlib.trace.frames import describe, describe_caller, from_caller
from proberlib.trace.ledger import Taking
from proberlib.trace.memory_ledgers import HeapBlocks
from proberlib.trace.objects import Objects
from proberlib.trace.request_history import RequestHistories
from proberlib.trace.stack import Halt, Leak
from proberlib.trace.tracee import Thread, Tracee, Trail
from proberlib.trace.unwind import Place
from proberlib.verdict.causes import Sighting
from proberlib.verdict.findings import Finding, Kind

# Stacks that agree this far are one origin.
_DEPTH = 8


class _LastModuleCode(RequestHistories):
    """Where a request's history proves nothing, the best lead is the module code that had it last."""

    def __init__(self) -> None:
        super().__init__()
        self._places: tuple[Place, ...] = ()

    def attach(self, process: Tracee) -> None:
        super().attach(process)
        process.hook_nginx({"ngx_http_create_request": self._forget})
        # A filter shows as it hands the reply on, and a handler as it ends the request.
        called_by_modules = ("ngx_http_write_filter", "ngx_http_finalize_request", "ngx_http_read_client_request_body")
        process.hook_nginx(dict.fromkeys(called_by_modules, self._note_caller))

    def _forget(self, _: Thread) -> None:
        self._places = ()

    def called_handler(self, call: Trail) -> None:
        if call.callee[0].object.kind == "module":
            self._places = call.places

    def _note_caller(self, thread: Thread) -> None:
        places = thread.trail().places
        for index, place in enumerate(places):
            if place.object.kind == "module":
                self._places = places[index:]
                return

    def of_stuck_request(self) -> tuple[Place, ...]:
        leads = [self.latest and self.latest.lead_when_cut_off]
        leads += [history.proven_lead() for _, history in self.still_open()]
        return next((lead.trail.places for lead in leads if lead), self._places)

    def of_broken_reply(self) -> tuple[Place, ...]:
        """A filter that swallows or refuses a reply calls nothing, so it is on no stack."""
        if self.latest and (lead := self.latest.holding_filter()):
            return lead.trail.places
        return self._places


def last_module_code(operation: Operation, finding: Finding) -> list[Sighting]:
    lead, places = _LastModuleCode(), tuple[Place, ...]()
    with TracedRun(operation, [lead], ["worker"]) as run:
        while not run.has_misbehaved and run.ops <= 3 * finding.ops and run.advance(1):
            pass
        if run.has_misbehaved:
            with run.lock:
                places = lead.of_broken_reply() if finding.kind is Kind.REPLY else lead.of_stuck_request()
    # Without a lead, nginx is not to be blamed while a module is loaded.
    has_modules = any(one.kind == "module" for one in Objects(operation.target.master()).by_path.values())
    halt = Halt("stuck", describe(places), detail=finding.evidence[0], is_owner_unknown=has_modules and not places)
    if finding.kind is Kind.REPLY:
        halt = halt._replace(kind="reply")
    return [Sighting(halt, finding.ops, "worker", [finding])]


class _HeldAtTheEnd(HeapBlocks):
    """Remembers the most that was held as a request ended, just before its pool gave it all back."""

    def __init__(self) -> None:
        super().__init__()
        self.most: list[Taking] = []

    def attach(self, process: Tracee) -> None:
        super().attach(process)
        process.hook_nginx({"ngx_http_free_request": partial(self._remember, process.pid)})

    def _remember(self, pid: int, _: Thread) -> None:
        self.most = max(self.most, list(self.held[pid].values()), key=len)


def growth_within(operation: Operation, finding: Finding) -> list[Sighting]:
    """A pool takes a new block for whoever fills it, so the stack with the most blocks is to blame."""
    ledger = _HeldAtTheEnd()
    with TracedRun(operation, [ledger], ["worker"]) as run:
        run.advance(1)
    if not ledger.most:
        return []
    origins = [from_caller(taking.trail.places)[:_DEPTH] for taking in ledger.most]
    [(origin, _)] = Counter(origins).most_common(1)
    stack = describe_caller(ledger.most[origins.index(origin)].trail.places)
    return [Sighting(Leak("heap block", stack, 0, is_within_request=True), finding.ops, "worker", [finding])]
