"""One cause for each fault, however many operations and gauges saw it."""

from __future__ import annotations

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import dropwhile, takewhile
from typing import NamedTuple

from proberlib.hunting.findings import ConfPlace, Finding, Kind
from proberlib.trace.stack import Frame, Halt, Leak, Stack, owner

# nginx reaches a handler through these. What lies beyond them tells only how the event arrived.
_DISPATCHERS = re.compile(
    r"ngx_(\w+_core_\w*phases?|conf_parse|event_expire_timers|process_events_and_timers|event_process_posted"
    r"|http_read_client_request_body|http_finalize_request|http_output_filter|http_send_header|destroy_pool)"
)
_MAX_FRAMES_IN_NGINX = 6


class Traced(NamedTuple):
    """What the tracer saw at one stack, while it repeated one trial's operation `ops` times."""

    what: Leak | Halt
    ops: int
    process: str
    findings: tuple[Finding, ...]
    """Those of the trial that this accounts for."""
    failed: Stack = ()
    """Under `faults`, the call that was made to fail."""
    failure: str = ""
    """Such as "malloc failed with ENOMEM"."""
    replay: str = ""
    """The command that fails only that call."""

    @property
    def kind(self) -> Kind:
        return self.what.kind if isinstance(self.what, Halt) else "leak"

    @property
    def site(self) -> tuple[object, ...]:
        """Equal for two sightings of one fault in one build."""
        # Without lines, two calls in one function that fail to the same effect could not be told apart in a report.
        failed = tuple((frame.line or 0, _name(frame)) for frame in blamed(self.failed))
        return self.kind, tuple(map(_place, blamed(self.what.stack))), failed


def blamed(stack: Stack) -> Stack:
    """The frames that tell one fault from another: the owner's own, up to where nginx called it.

    What the owner called is left out, since one forgotten `fopen` takes a descriptor and several heap blocks.
    """
    script = tuple(frame for frame in stack if frame.origin == "script")[:1]
    from_module = list(dropwhile(lambda frame: frame.origin != "module", stack))
    if script or from_module:
        return script or tuple(takewhile(lambda frame: frame.object == from_module[0].object, from_module))
    in_nginx = [frame for frame in stack if frame.origin == "nginx"] or list(stack)
    below = takewhile(lambda frame: not _DISPATCHERS.fullmatch(frame.function or ""), in_nginx[1:])
    return (*in_nginx[:1], *below)[:_MAX_FRAMES_IN_NGINX]


def _place(frame: Frame) -> tuple[str, str, int]:
    # A compiler may copy one line to several addresses.
    return frame.object, frame.file or "", frame.line or frame.offset


@dataclass(frozen=True)
class Cause:
    id: str
    sightings: Sequence[Traced]
    accepted_by: Sequence[str] = ()
    """The patterns of --accept that match it."""

    @property
    def kind(self) -> Kind:
        return self.sightings[0].kind

    @property
    def stack(self) -> Stack:
        return self.sightings[0].what.stack

    @property
    def failed(self) -> Stack:
        return self.sightings[0].failed

    @property
    def owner(self) -> str:
        """nginx may be where a worker dies of the null pointer that a module passed on."""
        return owner(self.stack + self.failed)

    @property
    def accepted(self) -> bool:
        return bool(self.accepted_by)

    @property
    def findings(self) -> list[Finding]:
        return list({id(finding): finding for traced in self.sightings for finding in traced.findings}.values())

    @property
    def places(self) -> list[ConfPlace]:
        return list(dict.fromkeys(place for finding in self.findings for place in finding.places))

    @property
    def source_line(self) -> Frame | None:
        """The line to look at first."""
        return next((frame for frame in blamed(self.stack) if frame.file and frame.line), None)

    @property
    def can_be_accepted(self) -> bool:
        """The tracer sees too little of Lua's heap or of an arena to tell that no other leak is beside it."""
        return not any(finding.gauge in ("lua_bytes", "arena_kb") for finding in self.findings)

    def matches(self, pattern: str) -> bool:
        # A stack that ends within a library is put down to nginx only for want of another owner.
        is_owned = any(frame.origin != "library" for frame in self.stack)
        names = [self.id, self.owner * is_owned, *(frame.function for frame in self.stack)]
        return self.can_be_accepted and any(name and fnmatchcase(name, pattern) for name in names)


def group(sightings: Iterable[Traced], accept: Collection[str] = ()) -> list[Cause]:
    """In the order in which they were first seen."""
    by_site: dict[tuple[object, ...], list[Traced]] = defaultdict(list)
    for traced in sightings:
        by_site[traced.site].append(traced)
    # Without debug information two faults in one function have the same names, and are numbered in order.
    namesakes: Counter[str] = Counter()
    ids = {}
    for site in sorted(by_site):
        names = _names(by_site[site][0])
        namesakes[names] += 1
        ids[site] = hashlib.sha256(f"{names} {namesakes[names]}".encode(errors="replace")).hexdigest()[:6]
    causes = [Cause(ids[site], seen) for site, seen in by_site.items()]
    return [Cause(cause.id, cause.sightings, list(filter(cause.matches, accept))) for cause in causes]


def account_for(known: Iterable[Cause], findings: Iterable[Finding], sightings: Collection[Traced]) -> bool:
    """Whether each of the findings was traced, and nothing was seen but the known causes."""
    sites = {cause.sightings[0].site for cause in known}
    are_traced = all(any(finding in traced.findings for traced in sightings) for finding in findings)
    return are_traced and all(traced.site in sites for traced in sightings)


def _names(traced: Traced) -> str:
    """What stays of a site when the code is edited elsewhere and built again."""
    stacks = (blamed(traced.what.stack), blamed(traced.failed))
    named = ([frame for frame in stack if frame.function] or stack for stack in stacks)
    return repr([traced.kind, *([(_name(frame), frame.line_in_function) for frame in stack] for stack in named)])


def _name(frame: Frame) -> str:
    # The optimizer adds suffixes such as ".isra.0". A function with no name is known only by its place.
    return (
        frame.function.partition(".")[0]
        if frame.function
        else f"{frame.file or frame.object}+{frame.line or frame.offset}"
    )
