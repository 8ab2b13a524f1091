"""The operation `memcheck`: everything is sent once to a private copy of nginx, under ASan or valgrind.

valgrind needs a second for each boot, and the trials leave a second processor idle. So where two servers of one conf
cannot get in each other's way, the tours are taken in a thread, beside the trials. What needs the trials' results comes
afterwards: a crash that the tours have not explained gets a second look, in which its operation is repeated.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial

from proberlib.conf.listeners import split_address
from proberlib.conf.tree import Conf
from proberlib.errors import ProberError
from proberlib.hunting import once
from proberlib.hunting.memcheck import crashes, outcome, tools
from proberlib.hunting.memcheck.crashes import Collapse
from proberlib.hunting.memcheck.private_copy import PrivateCopy
from proberlib.hunting.memcheck.tools import Asan, Tool, Valgrind
from proberlib.hunting.memcheck.tour import Stopped, Tour
from proberlib.hunting.operations.catalogue import ALL
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.passes import Pass
from proberlib.hunting.plan.step import ServerKind, Step
from proberlib.process.supervisor import Supervisor
from proberlib.server import hunted
from proberlib.server.boot import boot
from proberlib.server.spec import ServerSpec
from proberlib.text import one_line
from proberlib.verdict.findings import Finding, Label
from proberlib.verdict.observations import NotRun, Observation

# This stands for @PORT@ in a conf that is only read.
_ANY_PORT = 1
_MOST_SECOND_LOOKS = 4
_STOP_SECONDS = 2


class _ConfRead(Exception):
    def __init__(self, conf: Conf) -> None:
        self.conf = conf


def _stop_the_boot(conf: Conf) -> None:
    raise _ConfRead(conf)


class MemoryPass(Pass):
    def __init__(self, spec: ServerSpec, options: HuntOptions) -> None:
        super().__init__(spec, options)
        self._resources = ExitStack()
        self._tours: list[tuple[Tour, ServerSpec]] = []
        self._thread: threading.Thread | None = None
        self._beside: Future[bool] = Future()
        """Whether the thread has taken the tours."""
        self._is_closed = False

    def begin(self, steps: Sequence[Step]) -> None:
        confinement = self.spec.confinement
        # Two servers must not share a port, or a folder that they really change.
        if self.spec.port or confinement is None or confinement.opened or not confinement.guards_files:
            self._beside.set_result(False)
            return
        self._thread = threading.Thread(target=self._go_beside, args=[steps], name="proberlib-memcheck", daemon=True)
        self._thread.start()

    def _go_beside(self, steps: Sequence[Step]) -> None:
        try:
            may_go = self._is_wanted() and self._has_only_leased_ports()
            if may_go:
                self._take_tours(steps, has_time=True)
            self._beside.set_result(may_go)
        except Exception as error:
            self._beside.set_exception(error)
        finally:
            if self._is_closed:
                self._resources.close()

    def run(self, steps: Sequence[Step], earlier: Sequence[Observation]) -> Iterator[Observation | NotRun]:
        collapses = crashes.collapses_in(earlier)
        try:
            if not self._beside.result():
                if not self._is_wanted():
                    yield NotRun(outcome.NAME)
                    return
                self._take_tours(steps, has_time=bool(collapses) or outcome.is_asked_for(self.options))
        except ProberError as error:
            yield outcome.unable(one_line(str(error)), self.options)
            return
        self._look_again(steps, collapses)
        diaries = [tour.diary for tour, _ in self._tours]
        has_modules = bool(self.spec.modules) or self._has_users_module
        yield from outcome.observations(diaries, collapses, self.options, has_modules=has_modules)

    def close(self) -> None:
        self._is_closed = True
        for tour, _ in self._tours:
            tour.stop()
        if self._thread:
            # One that is still in a build or a boot cleans up after itself.
            self._thread.join(_STOP_SECONDS)
        if not (self._thread and self._thread.is_alive()):
            self._resources.close()

    def _is_wanted(self) -> bool:
        return outcome.is_asked_for(self.options) or ALL in self.options.named or self._has_users_module

    @cached_property
    def _has_users_module(self) -> bool:
        spec = self.spec
        if set(spec.modules) - set(spec.helper_modules) or tools.our_builds(spec):
            return True
        if spec.conf_file is None and "load_module" not in (spec.conf_text or ""):
            return False
        helpers = {str(path) for path in spec.helper_modules}
        return any(directive.first not in helpers for directive in self._conf.children("load_module"))

    def _has_only_leased_ports(self) -> bool:
        if self.spec.is_real_conf or (self.spec.is_minimal and "listen" not in self.spec.http):
            return True
        return all(split_address(listen.first)[1] == _ANY_PORT for listen in self._conf.walk("listen"))

    @cached_property
    def _conf(self) -> Conf:
        """As a boot would read it. Raises ProberError."""
        try:
            boot(replace(self.spec, port=self.spec.port or _ANY_PORT, edits=[_stop_the_boot]))
        except _ConfRead as read:
            return read.conf
        raise AssertionError("every boot edits its conf")

    def _tools(self, *, has_time: bool) -> list[tuple[Tool, ServerSpec]]:
        """What we build can be had both ways, and each tool sees what the other cannot. Raises ProberError."""
        chosen: list[tuple[Tool, ServerSpec]] = []
        if not self.options.uses_valgrind:
            if tools.has_asan(self.spec):
                return [(Asan(), self.spec)]
            with suppress(ProberError):
                chosen.append((Asan(), tools.rebuilt_with_asan(self.spec)))
        lack = tools.why_no_valgrind(self.spec)
        if lack and not chosen:
            raise ProberError(lack)
        if not lack and (has_time or not chosen):
            chosen.append((Valgrind(), self.spec))
        return chosen

    def _take_tours(self, steps: Sequence[Step], *, has_time: bool) -> None:
        """Raises ProberError if no tool can run."""
        chosen = self._tools(has_time=has_time)
        supervisor = self._resources.enter_context(Supervisor())
        failures = []
        for tool, spec in chosen:
            if spec.conf_text is None:
                # Under valgrind, each worker translates the same code anew. A suite says how many it needs.
                spec = replace(spec, workers=spec.workers or 1)
            tour = Tour(PrivateCopy(spec, supervisor), tool, self.options)
            self._tours.append((tour, spec))
            if self._is_closed:
                raise Stopped
            try:
                _go_round(tour, spec, steps)
            except ProberError as error:
                failures.append(f"under {tool.checker.name}, {error}")
                self._tours.pop()
        if not self._tours:
            raise ProberError("; ".join(failures))

    def _look_again(self, steps: Sequence[Step], collapses: Sequence[Collapse]) -> None:
        """A buffer may overflow only once a table has grown. Of two tools, the last sees nginx's own code too."""
        tour, spec = self._tours[-1]
        looked_at: set[str | None] = set()
        for collapse in collapses:
            seen = [one for taken, _ in self._tours for one in taken.diary.misuses]
            finding = collapse.finding
            if crashes.stands_alone(collapse, seen) or crashes.culprit_of(collapse, seen):
                continue
            if finding.path in looked_at or len(looked_at) == _MOST_SECOND_LOOKS:
                continue
            looked_at.add(finding.path)
            alike = [step for step in steps if step.operation == finding.operation]
            with suppress(ProberError):
                for kind in dict.fromkeys(step.server for step in alike):
                    own = [step for step in alike if step.server is kind]
                    repeats = 3 * finding.ops + self.options.ops
                    tour.take(once.spec_for(kind, spec), own, partial(_is_of, finding), repeats)


def _is_of(finding: Finding, label: Label) -> bool:
    return crashes.is_same_place(label, finding) and label.way == finding.way


def _go_round(tour: Tour, spec: ServerSpec, steps: Sequence[Step]) -> None:
    """With as few boots as can be. Raises ProberError."""
    sealed = hunted.for_changing_shapes(spec)
    changing = [step for step in steps if step.server is ServerKind.SEALED]
    others = [step for step in steps if step.server is not ServerKind.SEALED]
    if hunted.why_unfit_for_changes(sealed):
        changing = []

    choices = [(spec, others)]
    if any(step.server is ServerKind.VARIED for step in others):
        choices.insert(0, (hunted.for_variety(spec), others))
    if changing and spec.confinement and spec.confinement.is_sealed:
        choices.insert(0, (sealed, [*others, *changing]))
    # The trials, too, fall back on the conf as it is, and say so.
    for choice, own in choices:
        try:
            tour.take(choice, own)
        except ProberError:
            if choice is spec:
                raise
        else:
            if changing and choice is not sealed:
                with suppress(ProberError):
                    tour.take(sealed, changing)
            return
