"""One cause for each bug, however many operations and gauges saw it."""

from __future__ import annotations

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import dropwhile, takewhile
from typing import NamedTuple

from proberlib.probe.gauges import WATCHED
from proberlib.trace.stack import Frame, Halt, Leak, Stack, calling_script, owner
from proberlib.verdict.findings import BlockFate, ConfPlace, Finding, Kind
from proberlib.verdict.known import KnownLeak

# nginx reaches a handler through these. What lies beyond them tells only how the event arrived.
_DISPATCHERS = re.compile(
    r"ngx_(\w+_core_\w*phases?|conf_parse|event_expire_timers|process_events_and_timers|event_process_posted"
    r"|http_read_client_request_body|http_finalize_request|http_output_filter|http_send_header|destroy_pool)"
)
# A header, and the rounding up to a chunk's size.
_MOST_ADDED_BY_MALLOC = 32
_MAX_FRAMES_IN_NGINX = 6


class Failure(NamedTuple):
    """A call that `faults` made to fail."""

    stack: Stack = ()
    words: str = ""
    """Such as "malloc failed with ENOMEM"."""
    replay: str = ""
    """The command that fails only this call."""


class Sighting(NamedTuple):
    """What the tracer saw at one stack, while it repeated one trial's operation `ops` times."""

    what: Leak | Halt
    ops: int
    process: str
    findings: Sequence[Finding]
    """Those of the same trial that this accounts for."""
    failure: Failure = Failure()
    is_amid_modules: bool = False
    """A module was loaded, so a stack of nginx's frames alone does not show whose bug it is."""
    is_one_of_several: bool = False
    """The same trial leaked at other stacks too, so not all of its findings' evidence need be of this one."""

    def is_source_of(self, fate: BlockFate) -> bool:
        if not self.is_one_of_several:
            return True
        if not isinstance(self.what, Leak) or self.what.resource != "heap block" or not self.what.taken:
            return False
        return 0 <= fate.size - (self.what.size or 0) / self.what.taken <= _MOST_ADDED_BY_MALLOC

    @property
    def kind(self) -> Kind:
        return Kind(self.what.kind) if isinstance(self.what, Halt) else Kind.LEAK

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for two sightings of one bug in one build."""
        own = identity(self.own_frames)
        # Without lines, two calls in one function that fail to the same effect could not be told apart in a report.
        failed = tuple((frame.line or 0, _name(frame)) for frame in blamed(self.telling_failure))
        return self.kind, own, failed, self.symptom

    @property
    def guilty_stack(self) -> Stack:
        """nginx may trip over memory long after a module has taken or freed it."""
        if isinstance(self.what, Halt) and self.what.mistake:
            return self.what.mistake
        return self.what.stack

    @property
    def own_frames(self) -> Stack:
        """A line that misuses memory is one bug, whoever calls it."""
        frames = blamed(self.guilty_stack)
        return frames[:1] if self.kind is Kind.MEMORY else frames

    @property
    def telling_failure(self) -> Stack:
        """The stack of the failed call, unless the bug is the same whichever call fails."""
        if isinstance(self.what, Leak) and self.what.is_at_the_mistake:
            return ()
        return self.failure.stack

    @property
    def symptom(self) -> str:
        """What the client saw, where there is no stack to tell one stuck request or broken reply from another."""
        if not self.what.stack and self.kind in (Kind.STUCK, Kind.REPLY) and isinstance(self.what, Halt):
            return re.sub(r"\d+", "", self.what.detail or "")
        return ""


def identity(stack: Stack) -> tuple[object, ...]:
    """A compiler may copy one line to several addresses, so a line goes before an offset."""
    return tuple((frame.object, frame.file or "", frame.line or frame.offset, frame.lasting_name) for frame in stack)


def blamed(stack: Stack) -> Stack:
    """The frames that tell one bug from another: the owner's own, up to where nginx called it.

    What the owner called is left out, since one forgotten `fopen` takes a descriptor and several heap blocks.
    """
    if script := calling_script(stack):
        return (script,)
    from_module = list(dropwhile(lambda frame: frame.object_kind != "module", stack))
    if from_module:
        return tuple(takewhile(lambda frame: frame.object == from_module[0].object, from_module))
    in_nginx = [frame for frame in stack if frame.object_kind == "nginx"] or list(stack)
    below = takewhile(lambda frame: not _DISPATCHERS.fullmatch(frame.function or ""), in_nginx[1:])
    return (*in_nginx[:1], *below)[:_MAX_FRAMES_IN_NGINX]


class Excuses(NamedTuple):
    """What lets a cause pass."""

    accept: Collection[str] = ()
    """The patterns of --accept."""
    known: Collection[KnownLeak] = ()
    """The leaks that the hunted version of nginx is known to have."""


@dataclass(frozen=True)
class Cause:
    id: str
    sightings: Sequence[Sighting]
    excuses: Excuses

    @property
    def kind(self) -> Kind:
        return self.sightings[0].kind

    @property
    def signature(self) -> tuple[object, ...]:
        return self.sightings[0].signature

    @property
    def stack(self) -> Stack:
        return self.sightings[0].what.stack

    @property
    def failure(self) -> Failure:
        return self.sightings[0].failure

    @property
    def failures(self) -> list[Failure]:
        """Each call whose failure brings it about, once."""
        by_place = {blamed(sighting.failure.stack): sighting.failure for sighting in self.sightings}
        return [failure for failure in by_place.values() if failure.stack]

    @property
    def failed(self) -> Stack:
        return self.failure.stack

    @property
    def owner(self) -> str:
        if self.known:
            return "nginx"
        first = self.sightings[0]
        if isinstance(first.what, Halt) and first.what.is_owner_unknown:
            return "unknown"
        # A worker may die in nginx, of a null pointer that the module with the failed call passed on.
        name = owner(first.guilty_stack + self.failed)
        if name == "nginx" and first.is_amid_modules and not self.failed:
            return "unknown"
        return name

    @property
    def findings(self) -> list[Finding]:
        return [finding for sighting in self.sightings for finding in sighting.findings]

    @property
    def replay(self) -> str:
        """The command that brings it about by itself. Empty if a plain operation does so too."""
        replays = [finding.replay for finding in self.findings]
        if replays and all(replays):
            return replays[0]
        return self.failure.replay

    @property
    def locations(self) -> list[ConfPlace]:
        return list(dict.fromkeys(place for finding in self.findings for place in finding.locations))

    @property
    def source_line(self) -> Frame | None:
        """The line to look at first."""
        return next((frame for frame in blamed(self.sightings[0].guilty_stack) if frame.file and frame.line), None)

    @property
    def known(self) -> str | None:
        """For a leak of nginx's own that is on our list, the version that fixed it."""
        if self.kind is not Kind.LEAK or self.failed or any(one.process != "master" for one in self.sightings):
            return None
        return next((leak.words for leak in self.excuses.known if leak.is_taken_at(self.stack)), None)

    @property
    def accepted_by(self) -> list[str]:
        """The patterns of --accept that match it."""
        if not self.can_be_accepted:
            return []
        frames = self.stack + self.sightings[0].guilty_stack
        names = [self.id, *self._ids_by_handler(), *(frame.function for frame in frames if frame.function)]
        names += [frame.lasting_name for frame in frames if frame.function and frame.lasting_name]
        if self.can_be_accepted_by_owner:
            names.append(self.owner)
        return [pattern for pattern in self.excuses.accept if any(fnmatchcase(name, pattern) for name in names)]

    def _ids_by_handler(self) -> list[str]:
        """A stored `accept` list may know a leaked request by its handler, and by the one call that had failed."""
        ids = []
        for sighting in self.sightings:
            if isinstance(what := sighting.what, Leak) and what.handler:
                at_handler = sighting._replace(what=what._replace(stack=what.handler, is_at_the_mistake=False))
                ids.append(_id_of(_lasting_names(at_handler), 1))
        return ids

    @property
    def is_named_only_by_owner(self) -> bool:
        """Whether the user may wonder why it is not accepted."""
        return not self.accepted and any(fnmatchcase(self.owner, pattern) for pattern in self.excuses.accept)

    @property
    def accepted(self) -> bool:
        return bool(self.accepted_by)

    @property
    def is_excused(self) -> bool:
        return self.accepted or self.known is not None

    @property
    def can_be_accepted(self) -> bool:
        """Where the tracer sees only a part of what a gauge counts, a second leak could hide behind this one."""
        return not any(WATCHED[finding.gauge].is_opaque for finding in self.findings if not finding.incident)

    @property
    def can_be_accepted_by_owner(self) -> bool:
        """A crash or a hang often comes long after the mistake, in other code, so its owner is only a guess.

        So is the owner of a stack that ends within a library.
        """
        return self.kind is Kind.LEAK and any(frame.object_kind != "library" for frame in self.stack)


def group(sightings: Iterable[Sighting], excuses: Excuses) -> list[Cause]:
    """The causes, in the order in which they were first seen."""
    by_signature: dict[tuple[object, ...], list[Sighting]] = defaultdict(list)
    for sighting in sightings:
        by_signature[sighting.signature].append(sighting)
    # Without debug information two bugs in one function have the same names, and are numbered in order.
    namesakes: Counter[str] = Counter()
    ids = {}
    for signature in sorted(by_signature):
        names = _lasting_names(by_signature[signature][0]) + by_signature[signature][0].symptom
        namesakes[names] += 1
        ids[signature] = _id_of(names, namesakes[names])
    return [Cause(ids[signature], seen, excuses) for signature, seen in by_signature.items()]


def _id_of(names: str, number: int) -> str:
    return hashlib.sha256(f"{names} {number}".encode(errors="replace")).hexdigest()[:6]


def unexplained(findings: Iterable[Finding], sightings: Collection[Sighting]) -> list[Finding]:
    """Those of one trial's findings that none of its sightings accounts for."""
    return [finding for finding in findings if not any(finding in sighting.findings for sighting in sightings)]


def _lasting_names(sighting: Sighting) -> str:
    """What stays the same when the code is edited elsewhere and built again. Users store the ids made of this."""
    parts: list[object] = [sighting.kind.value]
    for stack in sighting.own_frames, blamed(sighting.telling_failure):
        named = [frame for frame in stack if frame.function] or stack
        parts.append([(_name(frame), frame.line_in_function) for frame in named])
    return repr(parts)


def _name(frame: Frame) -> str:
    if frame.lasting_name:
        return frame.lasting_name
    if frame.function:
        # The optimizer adds suffixes such as ".isra.0".
        return frame.function.partition(".")[0]
    return f"{frame.file or frame.object}+{frame.line or frame.offset}"
