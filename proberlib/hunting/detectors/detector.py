"""What the detectors share: whose calls they judge, and how they tell of one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

from proberlib.trace.frames import from_caller, function_of
from proberlib.trace.tracee import Thread, Watcher
from proberlib.trace.unwind import Place
from proberlib.verdict.findings import Incident, Label

_EVENT_LOOP = "ngx_process_events_and_timers"


class Offence(NamedTuple):
    """A call that must not be made."""

    places: tuple[Place, ...]
    words: str
    during: Label


class Detector(Watcher, ABC):
    """It watches the workers of one server."""

    kind: ClassVar[Literal["lock", "blocking"]]
    incident: ClassVar[Incident]

    def __init__(self, *, has_built_in_modules: bool) -> None:
        self.during = Label("")
        """What is being sent."""
        self._has_built_in_modules = has_built_in_modules

    @abstractmethod
    def offences(self) -> Sequence[Offence]:
        """Ask once the tracing has ended."""

    def stack_of_module(self, thread: Thread) -> tuple[Place, ...]:
        """The thread's stack if a module makes this call in the event loop, and otherwise nothing.

        So a thread pool is left out, and so are the loading of the conf and the start and the end of a process.
        """
        if thread.tid != thread.process.pid:
            return ()
        places = thread.trail().places
        callers = from_caller(places)
        for depth, place in enumerate(callers):
            if place.object.is_executable and function_of(place) == _EVENT_LOOP:
                has_module = any(inner.object.kind == "module" for inner in callers[:depth])
                # The one function that the loop calls to wait for events is nginx's own.
                if has_module or (self._has_built_in_modules and depth > 1):
                    return places
        return ()
