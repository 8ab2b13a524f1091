"""A cause in words. Every report, and the failure of a hunt from Python, says it this way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from proberlib.text import one_line
from proberlib.trace.stack import Frame, Halt, Leak, Stack
from proberlib.verdict.causes import Cause, Failure, Sighting, blamed
from proberlib.verdict.findings import ConfPlace, Finding, Kind, joined

_MAX_NAMED = 6
# A rate this close to a whole number differs from it only by an operation at the edge of the tracing.
_WHOLE = 0.06


def headline(cause: Cause) -> str:
    """Such as `leak in foo.so: 1 heap block of 16 bytes a request`."""
    what = cause.sightings[0].what
    details = _halt(what) if isinstance(what, Halt) else _leaks(cause)
    return f"{cause.kind.words} in {cause.owner}: {details}"


def seen_in(cause: Cause) -> str:
    """The operations and, unless it is only `/`, the paths."""
    names = []
    shapes = [finding.way for finding in cause.findings if finding.operation == "variety"]
    for finding in cause.findings:
        # `explore` and `memcheck` send those shapes too, which tells nothing new.
        if finding.operation != "variety" and not (finding.replay and finding.way in shapes):
            names.append(joined(finding.operation, finding.way))
    if shapes and names:
        # A plainer operation shows it too, so the shapes tell nothing.
        names.append("variety")
    elif shapes:
        names.append(f"variety {few(shapes)}")
    operations = few(names)
    paths = few(finding.path for finding in cause.findings if finding.path)
    return operations if paths in ("", "/") else f"{operations} on {paths}"


def excuse(cause: Cause) -> str:
    """Why it does not fail the run. Empty if it does."""
    if cause.known:
        return f"known: {cause.known}"
    return "accepted" if cause.accepted else ""


def describe(cause: Cause) -> list[str]:
    title = [headline(cause)]
    if cause.findings:
        title.append(f"({seen_in(cause)})")
    title += [f"[{cause.id}]", excuse(cause)]
    lines = ["   ".join(title).rstrip(), *_indented(telling(cause.stack))]
    if isinstance(what := cause.sightings[0].what, Halt):
        for verb, stack in ("allocated", what.allocated), ("freed", what.freed):
            if stack:
                lines += [f"  {verb} at:", *_indented(telling(stack))]
    if len(cause.failures) > 1:
        lines += _many_failures(cause.failures)
    elif cause.failed:
        lines += [f"  after {cause.failure.words} at:", *_indented(telling(cause.failed))]
    lines += [f"  {line}" for line in (*where(cause.locations), *_remarks(cause))]
    if cause.replay:
        lines.append(f"  replay: {cause.replay}")
    return list(map(one_line, lines))


def _many_failures(failures: Sequence[Failure]) -> list[str]:
    lines = [f"  after any of these {len(failures)} failures:"]
    for failure in failures:
        name, place = name_and_place(blamed(failure.stack)[0])
        lines.append(f"    {failure.words} in {joined(name, place and f'at {place}')}")
    return lines


def _remarks(cause: Cause) -> list[str]:
    """What the gauges and the log add to a stack: the incidents that it led to, Lua's tables, and any contents."""
    first_of_gauge: dict[str, Finding] = {}
    for finding in cause.findings:
        first_of_gauge.setdefault(finding.gauge, finding)
    remarks: list[str] = []
    for finding in first_of_gauge.values():
        if finding.fate and any(sighting.is_source_of(finding.fate) for sighting in cause.sightings):
            remarks.append(finding.fate.words)
        remarks += finding.contents
        # After a failed call, and of a single request, the headline has said all that the incident would.
        tells_more = cause.kind in (Kind.CRASH, Kind.HANG, Kind.LEAK) or finding.kind is not cause.kind
        if finding.incident and not cause.failed and tells_more:
            remarks += [f"{finding.incident.words}:", *(f"  {line}" for line in finding.evidence)]
    return remarks


def describe_finding(finding: Finding) -> list[str]:
    details = [*finding.evidence, *where(finding.locations)]
    if finding.replay:
        details.append(f"replay: {finding.replay}")
    return [one_line(str(finding)), *(f"    {one_line(line)}" for line in details)]


def where(places: Sequence[ConfPlace]) -> list[str]:
    """A line for each location that the requests passed."""
    lines = [f"in {name_of(place)}, at {place.file}:{place.line}" for place in places[:_MAX_NAMED]]
    if len(places) > _MAX_NAMED:
        lines.append(f"and in {len(places) - _MAX_NAMED} more")
    return lines


def name_of(place: ConfPlace) -> str:
    if not place.location:
        return f"server {place.server}"
    return joined(f"location {place.location}", place.server and f"of {place.server}")


def telling(stack: Stack) -> Stack:
    """The stack as far as the first frame beyond the bug's own, which says how nginx got there."""
    own = blamed(stack)
    if not own:
        return stack
    end = stack.index(own[-1])
    scripts = tuple(frame for frame in stack[end:] if frame.object_kind == "script")
    if own[0].object_kind == "script":
        # Of the C that Lua called, only the function that it called by name tells anything.
        called = [frame for frame in stack[:end] if frame.function and "luajit" not in frame.object]
        return (*called[-1:], *scripts)
    if scripts:
        return (*stack[: end + 1], *scripts)
    return stack[: end + 2]


def name_and_place(frame: Frame) -> tuple[str, str]:
    if frame.file and frame.line:
        return frame.function or frame.object, f"{frame.file}:{frame.line}"
    if frame.function:
        return frame.function, "" if frame.object_kind == "nginx" else frame.object
    return f"{frame.object}+{frame.offset:#x}", ""


def _indented(stack: Stack) -> list[str]:
    rows = [name_and_place(frame) for frame in stack]
    width = max((len(name) for name, place in rows if place), default=0)
    return [f"    {name:<{width}}    {place}".rstrip() for name, place in rows]


def few(names: Iterable[str]) -> str:
    """The first few distinct names, and how many more there are."""
    distinct = list(dict.fromkeys(names))
    text = ", ".join(distinct[:_MAX_NAMED])
    if len(distinct) > _MAX_NAMED:
        text += f" and {len(distinct) - _MAX_NAMED} more"
    return text


def _halt(halt: Halt) -> str:
    if halt.kind != "crash":
        return halt.detail or "a worker no longer returns to its event loop"
    if halt.signal is None:
        return "a worker exited"
    if halt.address is None:
        return halt.signal
    return f"{halt.signal} at address {halt.address:#x}"


def _leaks(cause: Cause) -> str:
    """The amounts of the trial that saw it first. One call can take several kinds of thing."""
    first = cause.sightings[0]
    if isinstance(first.what, Leak) and first.what.is_within_request:
        return "memory grows for as long as one request lasts"
    by_resource: dict[str, list[tuple[Leak, int]]] = defaultdict(list)
    for sighting in cause.sightings:
        if isinstance(sighting.what, Leak) and _trial_of(sighting) == _trial_of(first):
            by_resource[sighting.what.resource].append((sighting.what, max(sighting.ops, 1)))
    unit = first.findings[0].unit if first.findings else "operation"
    return " and ".join(_rate(resource, seen, unit) for resource, seen in by_resource.items())


def _trial_of(sighting: Sighting) -> tuple[object, ...]:
    return sighting.process, sighting.failure.stack, *(finding.label for finding in sighting.findings[:1])


def _rate(resource: str, seen: Sequence[tuple[Leak, int]], unit: str) -> str:
    """Each leak comes with the number of operations in which it was gained."""
    taken = sum(leak.taken / ops for leak, ops in seen)
    size = sum((leak.size or 0) / ops for leak, ops in seen)
    details = few(leak.detail for leak, _ in seen if leak.detail)
    if details:
        details = f" ({details})"
    rate = taken or size
    if 0 < rate < 1 - _WHOLE:
        interval = _counted(round(1 / rate, 1 if rate > 0.1 else None), unit)
        if resource == unit:
            return f"1 in {interval} is left unfinished{details}"
        return f"{_amount(resource, taken, size)}{details} in {interval}"
    if resource == unit:
        return f"every {unit} is left unfinished{details}"
    article = "an" if unit[0] in "aeiou" else "a"
    return f"{_amount(resource, taken, size)}{details} {article} {unit}"


def _amount(resource: str, taken: float, size: float) -> str:
    """What one operation loses or, for a rare leak, what is lost each time."""
    rate = taken or size
    is_whole = abs(rate - round(rate)) <= _WHOLE
    count = max(1, round(rate, None if is_whole else 1))
    if not taken:
        return f"a {resource} that grows by {_counted(count, 'byte')}"
    if not size:
        return _counted(count, resource)
    text = f"{_counted(count, resource)} of {_counted(max(1, round(size / taken * count)), 'byte')}"
    return text if count == 1 else f"{text} in all"


def _counted(count: float, noun: str) -> str:
    if count != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{count:.10g} {noun}"
