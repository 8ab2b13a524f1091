"""One boot of the private copy under a checker, and the misuses that it has reported."""

from __future__ import annotations

import logging
import os
import re
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from proberlib.errors import ProberError
from proberlib.hunting.memcheck.blame import Misuse, judge
from proberlib.hunting.memcheck.complaints import Act, Complaint, Spot
from proberlib.hunting.memcheck.naming import Namer
from proberlib.hunting.memcheck.pool_patch import UnknownBuild
from proberlib.hunting.memcheck.private_copy import PrivateCopy
from proberlib.hunting.memcheck.tools import Tool
from proberlib.probe import cycle, ngx_pool, procfs
from proberlib.probe.memory import Memory, Unreadable
from proberlib.server.boot import OwnServer, boot, is_ours
from proberlib.server.error_log import read_lines
from proberlib.server.spec import ServerSpec
from proberlib.trace.stack import Untraceable
from proberlib.trace.tracer import Tracer

_log = logging.getLogger(__name__)


class CheckedServer:
    def __init__(self, copy: PrivateCopy, tool: Tool) -> None:
        self._copy = copy
        self._tool = tool
        self._reports = copy.new_report_folder()
        self._namer = Namer(copy.launch.binary, copy.originals)
        self._sizes: dict[Path, int] = {}
        self._taken: Counter[Path] = Counter()
        """How many complaints of each process have been read."""
        self._is_overwritten = False
        self._has_used_unwritten = False
        self._server: OwnServer | None = None
        self._resources = ExitStack()

    def start(self, spec: ServerSpec) -> OwnServer:
        """Raises ProberError. There may then still be misuses to take, from the loading of the conf."""
        patience = spec.patience._replace(scale=spec.patience.scale * self._tool.slowness)
        spec = replace(spec, patience=patience)
        spec = self._tool.applied_to(spec, self._copy, self._reports)
        self._server = server = self._resources.enter_context(boot(spec))
        self._namer.learn_addresses(server.master())
        try:
            if not self._tool.is_in(server.master()):
                raise ProberError(f"nginx did not start under {self._tool.checker.name}")
            with closing(Memory(server.master())) as memory:
                if memory.word(cycle.pool_of(memory) + ngx_pool.MAX) != 0:
                    raise UnknownBuild("whose pools are made in a way that we do not know")
        except (Unreadable, PermissionError, procfs.Gone) as error:
            raise ProberError(f"the copy of nginx cannot be read: {error}") from None
        if watchers := self._tool.watchers():
            workers = [worker.pid for worker in server.snapshot(["pid"]).workers]
            # The tool works without them too, and sees less.
            with suppress(Untraceable):
                self._resources.enter_context(Tracer(server.master(), workers, watchers))
        return server

    def take_misuses(self) -> list[Misuse]:
        """Those since the last call, up to the first that is fatal. Raises NeedsOrigins."""
        misuses = []
        for complaint in self._take_complaints():
            misuse = judge(complaint, self._namer, knows_origins=self._tool.knows_origins)
            if misuse is None:
                _log.debug("no bug: %s", complaint)
                continue
            if not self._only_follows(misuse):
                misuses.append(misuse)
                if misuse.is_fatal:
                    break
            self._is_overwritten |= complaint.act is Act.WRITE
            self._has_used_unwritten |= complaint.act.uses_unwritten
        return misuses

    def _only_follows(self, misuse: Misuse) -> bool:
        """A long overflow wrecks the blocks behind it, and an unwritten pointer leads anywhere."""
        is_crash = misuse.complaint.act is Act.CRASH
        if self._has_used_unwritten and (is_crash or misuse.complaint.spot is Spot.NOWHERE):
            return not misuse.complaint.act.uses_unwritten
        stack = misuse.halt.stack
        is_in_a_module = bool(stack) and stack[0].object_kind == "module"
        return self._is_overwritten and (misuse.is_fatal or not misuse.halt.mistake) and not is_in_a_module

    def _take_complaints(self) -> Iterator[Complaint]:
        for report in sorted(self._reports.iterdir()):
            size = report.stat().st_size
            if size == self._sizes.get(report):
                continue
            self._sizes[report] = size
            complaints = self._tool.complaints(report.read_text(errors="replace"))
            new, self._taken[report] = complaints[self._taken[report] :], len(complaints)
            for complaint, following in zip(new, [*new[1:], None], strict=False):
                # valgrind complains of a wild address just before the process dies of it.
                is_wild = complaint.act in (Act.READ, Act.WRITE) and complaint.spot is Spot.NOWHERE
                if not (is_wild and following and following.act is Act.CRASH):
                    yield complaint

    def last_words(self) -> str:
        """If the tool itself could not go on, it may have said why in place of a report."""
        lines = (line for report in self._reports.iterdir() for line in read_lines(report))
        return next((said[1] for line in lines if (said := re.match(r"==\d+==(.+)", line))), "")

    def kill(self) -> None:
        """It may be called from any thread. To end in good order would take valgrind as long as a whole tour."""
        if self._server:
            master = self._server.master()
            with suppress(procfs.Gone, ProcessLookupError):
                for pid in filter(is_ours, [master, *procfs.children(master)]):
                    os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._resources.close()
