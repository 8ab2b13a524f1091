"""Explains what ASan has found in an ordinary trial, with a module that was built for it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from proberlib.errors import ProberError
from proberlib.hunting.memcheck import asan_reports
from proberlib.hunting.memcheck.blame import judge
from proberlib.hunting.memcheck.naming import Namer
from proberlib.hunting.memcheck.private_copy import PrivateCopy, launch_of
from proberlib.hunting.memcheck.tools import Asan
from proberlib.hunting.memcheck.tour import Tour
from proberlib.hunting.servers import Rig
from proberlib.process.supervisor import Supervisor
from proberlib.server.boot import OwnServer
from proberlib.server.target import Target
from proberlib.trace.halts import Death
from proberlib.trace.stack import Halt, Untraceable
from proberlib.verdict.causes import Sighting
from proberlib.verdict.findings import Finding
from proberlib.waiting import wait_until

_TAIL_BYTES = 256 << 10


def explain(rig: Rig, finding: Finding) -> list[Sighting]:
    """In a trial ASan unwinds in the quick way, which loses the stack of an allocation in nginx's first frame.

    So the operation is repeated on the private copy. If that shows nothing, the trial's own report must do.
    """
    server, operation = rig.operation.target, rig.operation
    assert isinstance(server, OwnServer)
    halt = wait_until(lambda: _last_reported(server), server.timeout)
    if not halt:
        raise Untraceable("ASan's report is not in the error log")
    halts: Sequence[Halt] = ()
    if not operation.is_users_own:
        rig.close()
        rig.supply.close()
        with suppress(ProberError), Supervisor() as supervisor:
            tour = Tour(PrivateCopy(server.spec, supervisor), Asan(), operation.options)
            tour.take(server.spec, [operation.step], repeats=finding.ops)
            halts = [misuse.halt for _, misuse in tour.diary.misuses if misuse.halt.kind == "memory"]
    return [Sighting(one, finding.ops, "worker", [finding]) for one in dict.fromkeys(halts or [halt])]


def of_death(server: Target, death: Death) -> Halt:
    """As the tracer describes it, unless it was ASan that ended the process."""
    is_by_asan = death.signal == "SIGABRT" and any(one.object.name.startswith("libasan") for one in death.places)
    if is_by_asan and isinstance(server, OwnServer) and (halt := _last_reported(server)):
        return halt
    return death.described()


def _last_reported(server: OwnServer) -> Halt | None:
    """The misuse of memory that ASan has last logged there, if any."""
    for name in ("error.log", "server.err"):
        with suppress(FileNotFoundError), (server.folder / "logs" / name).open("rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES))
            for complaint in asan_reports.parse(log.read().decode(errors="replace"))[-1:]:
                namer = Namer(launch_of(server.spec).binary, {})
                namer.learn_addresses(server.master())
                misuse = judge(complaint, namer, knows_origins=True)
                if misuse and misuse.halt.kind == "memory":
                    return misuse.halt
    return None
