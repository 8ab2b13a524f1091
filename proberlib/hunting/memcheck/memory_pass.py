"""The operation `memcheck`: everything is sent once to a private copy of nginx, under ASan or valgrind.

valgrind needs a second for each boot, and the trials leave a second processor idle. So where two servers of one conf
cannot get in each other's way, the tours are taken in a thread, beside the trials. What needs the trials' results comes
afterwards: a crash that the tours have not explained gets a second look, in which its operation is repeated.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

from proberlib.conf.listeners import split_address
from proberlib.conf.tree import Conf
from proberlib.errors import ProberError
from proberlib.hunting.memcheck import crashes, outcome, tools
from proberlib.hunting.memcheck.courier import send_unchecked
from proberlib.hunting.memcheck.inspection import Inspection, choose_tools
from proberlib.hunting.memcheck.tour import Stopped
from proberlib.hunting.operations.catalogue import ALL
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.passes import Pass
from proberlib.hunting.plan.step import Step
from proberlib.process.supervisor import Supervisor
from proberlib.server import hunted
from proberlib.server.boot import boot
from proberlib.server.spec import ServerSpec
from proberlib.verdict.observations import NotRun, Observation

# This stands for @PORT@ in a conf that is only read.
_ANY_PORT = 1
_POLL_SECONDS = 0.02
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
        self._inspection: Inspection | None = None
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        """What ended the thread."""
        self._trials_over = threading.Event()
        self._is_closed = False

    def begin(self, steps: Sequence[Step]) -> None:
        if hunted.can_have_company(self.spec):
            self._thread = threading.Thread(target=self._beside, args=[steps], name="proberlib-memcheck", daemon=True)
            self._thread.start()

    def _beside(self, steps: Sequence[Step]) -> None:
        """`explore` adds to the steps while this goes on."""
        try:
            if self._is_wanted() and self._has_only_leased_ports():
                inspection = self._inspect(has_time=True)
                inspection.take_new(steps, keeps_servers=True)
                while not self._trials_over.wait(_POLL_SECONDS):
                    inspection.take_new(steps, keeps_servers=True)
        except Exception as error:
            self._failure = error
        finally:
            if self._is_closed:
                self._resources.close()

    def _inspect(self, *, has_time: bool) -> Inspection:
        chosen = choose_tools(self.spec, self.options, has_time=has_time)
        self._inspection = Inspection(chosen, self.options, self._resources.enter_context(Supervisor()))
        self._resources.callback(self._inspection.close)
        if self._is_closed:
            raise Stopped
        return self._inspection

    def run(self, steps: Sequence[Step], earlier: Sequence[Observation]) -> Iterator[Observation | NotRun]:
        if not earlier:
            # With no trial, this is how the user hears of a conf that cannot boot, and of the lines that run.
            send_unchecked(self.spec, steps, self.options)
        self._trials_over.set()
        if self._thread:
            self._thread.join()
        if not self._is_wanted():
            yield NotRun(outcome.NAME)
            return
        collapses = crashes.collapses_in(earlier)
        try:
            if self._failure:
                raise self._failure
            has_time = bool(collapses) or self.options.is_sample or self._is_named()
            inspection = self._inspection or self._inspect(has_time=has_time)
            inspection.take_new(steps)
            has_run = any(diary.has_run for diary in inspection.diaries)
            if not (has_run or has_time or self._thread) and tools.our_builds(self.spec):
                # Where ASan does not start, valgrind may.
                inspection = self._inspect(has_time=True)
                inspection.take_new(steps)
        except ProberError as error:
            yield outcome.unable(str(error), self.options)
            return
        inspection.look_again(steps, collapses)
        has_modules = bool(self.spec.modules) or self._has_users_module or "add-module" in self.spec.nginx.configured
        yield from outcome.observations(inspection.diaries, collapses, self.options, has_modules=has_modules)

    def close(self) -> None:
        self._is_closed = True
        self._trials_over.set()
        if self._inspection:
            self._inspection.stop()
        if self._thread:
            self._thread.join(_STOP_SECONDS)
        # A thread that is still in a build or a boot cleans up after itself.
        if not (self._thread and self._thread.is_alive()):
            self._resources.close()

    def _is_wanted(self) -> bool:
        return self._is_named() or self._has_users_module

    def _is_named(self) -> bool:
        return outcome.is_asked_for(self.options) or ALL in self.options.named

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
