"""A cause in words. Every report, and the failure of a hunt from Python, says it this way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from proberlib.hunting.causes import Cause, Traced, blamed
from proberlib.hunting.findings import INCIDENTS, ConfPlace, Finding, label
from proberlib.probe.evidence import Leftover, in_words
from proberlib.text import one_line
from proberlib.trace.stack import Frame, Halt, Leak, Stack

_MAX_NAMED = 6
# So close to a whole number that the difference is an operation at the edge of the tracing.
_WHOLE = 0.06


def headline(cause: Cause) -> str:
    """Such as `leak in foo.so: 1 heap block of 16 bytes a request`."""
    first = cause.sightings[0]
    return f"{cause.kind} in {cause.owner}: {_halt(first.what) if isinstance(first.what, Halt) else _leaks(cause)}"


def seen_in(cause: Cause) -> str:
    """The operations and, unless it is only `/`, the paths."""
    findings = cause.findings
    operations = few([label(finding.operation, finding.way) for finding in findings])
    paths = few([finding.path for finding in findings if finding.path])
    return operations if paths in ("", "/") else f"{operations} on {paths}"


def describe(cause: Cause) -> list[str]:
    seen = f"   ({seen_in(cause)})" * bool(cause.findings)
    lines = [f"{headline(cause)}{seen}   [{cause.id}]{'   accepted' * cause.accepted}"]
    lines += _indented(telling(cause.stack))
    if cause.failed:
        lines += [f"  after {cause.sightings[0].failure} at:", *_indented(telling(cause.failed))]
    lines += [*(f"  {line}" for line in where(cause.places)), *_remarks(cause)]
    lines += [f"  replay: {cause.sightings[0].replay}"] * bool(cause.failed)
    return list(map(one_line, lines))


def _remarks(cause: Cause) -> list[str]:
    """What the gauges and the log add to a stack: the incidents that it led to, Lua's tables, and any contents."""
    remarks = []
    for finding in {finding.gauge: finding for finding in reversed(cause.findings)}.values():
        # After a failed call, the headline has said all that the incident would.
        if finding.gauge in INCIDENTS and not cause.failed:
            remarks += [f"  {INCIDENTS[finding.gauge]}:", *(f"    {line}" for line in finding.evidence)]
        else:
            facts = [fact for fact in finding.facts if isinstance(fact, Leftover)]
            texts = [fact for fact in facts if fact.item.kind.endswith((" text", "lua table"))]
            remarks += [f"  {line}" for line in in_words(texts)]
    return remarks


def describe_finding(finding: Finding) -> list[str]:
    return [one_line(str(finding)), *(f"    {one_line(line)}" for line in (*finding.evidence, *where(finding.places)))]


def where(places: Sequence[ConfPlace]) -> list[str]:
    """A line for each location that the requests passed."""
    lines = [f"in {name_of(place)}, at {place.file}:{place.line}" for place in places]
    return lines[:_MAX_NAMED] + [f"and in {len(lines) - _MAX_NAMED} more"] * (len(lines) > _MAX_NAMED)


def name_of(place: ConfPlace) -> str:
    return f"location {place.location} of {place.server}" if place.location else f"server {place.server}"


def telling(stack: Stack) -> Stack:
    """As far as the first frame beyond the fault's own, which says how nginx got there."""
    own = blamed(stack)
    if own and own[0].origin == "script":
        return tuple(frame for frame in stack if frame.origin == "script")
    return stack[: stack.index(own[-1]) + 2] if own else stack


def name_and_place(frame: Frame) -> tuple[str, str]:
    if frame.file and frame.line:
        return frame.function or frame.object, f"{frame.file}:{frame.line}"
    if frame.function:
        return frame.function, "" if frame.origin == "nginx" else frame.object
    return f"{frame.object}+{frame.offset:#x}", ""


def _indented(stack: Stack) -> list[str]:
    rows = [name_and_place(frame) for frame in stack]
    width = max((len(name) for name, place in rows if place), default=0)
    return [f"    {name:<{width}}    {place}".rstrip() for name, place in rows]


def few(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MAX_NAMED
    return ", ".join(distinct[:_MAX_NAMED]) + (f" and {more} more" if more > 0 else "")


def _halt(halt: Halt) -> str:
    if halt.kind == "hang":
        return halt.detail or "a worker no longer returns to its event loop"
    if halt.signal is None:
        return "a worker exited"
    return halt.signal + ("" if halt.address is None else f" at address {halt.address:#x}")


def _leaks(cause: Cause) -> str:
    """The amounts of the trial that saw it first. One call can take several kinds of thing."""
    first = cause.sightings[0]
    by_resource: dict[str, list[tuple[Leak, int]]] = defaultdict(list)
    for traced in cause.sightings:
        if isinstance(traced.what, Leak) and _trial_of(traced) == _trial_of(first):
            by_resource[traced.what.resource].append((traced.what, traced.ops))
    unit = first.findings[0].unit if first.findings else "operation"
    return " and ".join(_rate(leaks, unit) for leaks in by_resource.values())


def _trial_of(traced: Traced) -> tuple[str, ...]:
    return traced.process, *(finding.label for finding in traced.findings[:1])


def _rate(seen: Sequence[tuple[Leak, int]], unit: str) -> str:
    """Each leak comes with the number of operations in which it was gained."""
    leaks = [leak for leak, _ in seen]
    taken = sum(leak.taken / max(ops, 1) for leak, ops in seen)
    size = sum((leak.size or 0) / max(ops, 1) for leak, ops in seen)
    rate = taken or size
    count = max(1, round(rate) if abs(rate - round(rate)) <= _WHOLE else round(rate, 1))
    if not taken:
        text = f"a {leaks[0].resource} that grows by {_counted(count, 'byte')}"
    elif size:
        total = _counted(max(1, round(size / taken * count)), "byte")
        text = f"{_counted(count, leaks[0].resource)} of {total}{' in all' * (count != 1)}"
    else:
        text = _counted(count, leaks[0].resource)
    if details := few([leak.detail for leak in leaks if leak.detail]):
        text += f" ({details})"
    if 0 < rate < 1 - _WHOLE:
        return f"{text} in {_counted(round(1 / rate, 1 if rate > 0.1 else None), unit)}"
    return f"{text} {'an' if unit[0] in 'aeiou' else 'a'} {unit}"


def _counted(count: float, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:.10g} {noun if count == 1 else plural}"
