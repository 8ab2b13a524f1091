"""Sets a hunt's servers up to count lines, and turns the count into what the verdict needs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from proberlib.hunting.built_in import name_of_module_in
from proberlib.hunting.options import HuntOptions
from proberlib.server.counted import enrol_own
from proberlib.server.spec import ServerSpec
from proberlib.trace.code_map import SourceFile
from proberlib.trace.line_counter import Count, LineCounter
from proberlib.verdict.code import ModuleCode


def counting(spec: ServerSpec, options: HuntOptions) -> ServerSpec:
    counter = LineCounter("--no-trace was given" if options.no_trace else None)
    enrol_own(counter, spec)
    return replace(spec, line_counter=counter)


def counted(spec: ServerSpec) -> list[ModuleCode]:
    """What has run by now, in all the servers of this spec."""
    counter = spec.line_counter
    if counter is None:
        return []
    return [_summary(identity.name, count, counter.used_directives) for identity, count in counter.counts.items()]


def _summary(name: str, count: Count, used: set[str]) -> ModuleCode:
    name = name_of_module_in(count.path) or name
    unused = sorted({directive.name for directive in count.directives} - used)
    code_map = count.code_map
    if count.unknown or code_map is None:
        return ModuleCode(name, count.is_users_own, unused_directives=unused, unknown=count.unknown)
    lines: defaultdict[SourceFile, dict[int, bool]] = defaultdict(dict)
    for line, offsets in code_map.lines.items():
        lines[line.file][line.number] = not count.hit.isdisjoint(offsets)
    functions = {function: not count.hit.isdisjoint(offsets) for function, offsets in code_map.functions.items()}
    return ModuleCode(name, count.is_users_own, code_map.unit, dict(lines), functions, unused, count.has_served)
