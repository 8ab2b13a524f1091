"""Line coverage in words, as JSON and as an lcov tracefile."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from proberlib.probe.evidence import counted
from proberlib.process.outcome import measured
from proberlib.report.source import find_source, source_lines
from proberlib.text import one_line
from proberlib.trace.code_map import CodeUnit, Function, SourceFile
from proberlib.trace.stack import Frame
from proberlib.verdict import code
from proberlib.verdict.code import ModuleCode, Share
from proberlib.verdict.report import Report, Verdict

_MOST_FUNCTIONS = 5
_MOST_DIRECTIVES = 12
_MOST_IN_THE_VERDICT = 2


def in_the_verdict(report: Report) -> list[ModuleCode]:
    """Those whose share follows the word "clean"."""
    if report.verdict is not Verdict.CLEAN:
        return []
    return [module for module in code.tested(report.run.code) if module.is_users_own]


def extents(report: Report) -> list[str]:
    modules = in_the_verdict(report)
    if len(modules) > _MOST_IN_THE_VERDICT and not any(module.unknown for module in modules):
        shares = [module.share for module in modules]
        together = Share(sum(one.run for one in shares), sum(one.total for one in shares), shares[0].unit)
        return [together.of(f"{len(modules)} modules")]
    return [share_of(module) for module in modules]


def share_of(module: ModuleCode) -> str:
    if module.unknown:
        return f"an unknown share of {module.object}"
    return module.share.of(module.object)


def lines(report: Report) -> list[str]:
    """What stands just above the verdict."""
    modules, stated = report.run.code, in_the_verdict(report)
    if len(stated) > _MOST_IN_THE_VERDICT:
        stated = []
    found = [f"code not counted: {module.object}: {module.unknown}" for module in modules if module.unknown]
    if shares := [share_of(module) for module in modules if not module.unknown and module not in stated]:
        found.append(f"code that ran: {', '.join(shares)}")
    own = [module for module in code.tested(modules) if module.is_users_own]
    for module in own:
        where = f" in {module.object}" if len(own) > 1 else ""
        if missed := _not_run(module):
            found.append(f"not run{where}: {missed}")
        if module.unused_directives:
            found.append(f"unused directives{where}: {_first_of(module.unused_directives, _MOST_DIRECTIVES)}")
    return list(map(one_line, found))


def _not_run(module: ModuleCode) -> str:
    missed = module.not_run
    # In a stripped file only the exported functions have names, and an address would tell the reader nothing.
    named = [function for function in missed if not function.name.startswith("0x")]
    if named or not missed:
        return _first_of([describe(function) for function in named[:_MOST_FUNCTIONS]], _MOST_FUNCTIONS, len(missed))
    return f"{counted(len(missed), 'function')}, which have no names; build it with -g to see them and their lines"


def describe(function: Function) -> str:
    if function.declared is None:
        return f"{function.name} ({counted(function.size, 'byte')})"
    place = f"{shown_name(function.declared.file)}:{function.declared.number}"
    return f"{function.name} ({place}, {counted(function.size, 'line')})"


def _first_of(names: Sequence[str], most: int, total: int | None = None) -> str:
    more = (total or len(names)) - len(names[:most])
    return ", ".join(names[:most]) + (f" and {more} more" if more else "")


def _as_frame(file: SourceFile) -> Frame:
    return Frame("", 0, file=file.name, source=file.path)


def _absolute_path(file: SourceFile) -> Path:
    """Where it is now or, failing that, where it was compiled."""
    return Path(os.path.abspath(find_source(_as_frame(file)) or file.path))


def shown_name(file: SourceFile) -> str:
    """From the current folder if it lies below that, and otherwise as the compiler was given it."""
    path = _absolute_path(file)
    if path.is_relative_to(Path.cwd()) and path.is_file():
        return str(path.relative_to(Path.cwd()))
    return file.name


class MarkedLine(NamedTuple):
    number: int
    text: str
    has_run: bool | None
    """None for a line with no code."""


def marked_source(module: ModuleCode, file: SourceFile) -> list[MarkedLine]:
    """Empty if the file is not there, or is too short to be the one that was compiled."""
    marks = module.lines[file]
    texts = source_lines(_as_frame(file))
    if max(marks) > len(texts):
        return []
    return [MarkedLine(number, text, marks.get(number)) for number, text in enumerate(texts, 1)]


def as_json(module: ModuleCode) -> dict[str, object]:
    if module.unknown:
        return {"object": module.object, "unknown": module.unknown, "unused_directives": module.unused_directives}
    # To find a file takes long, and many functions share one.
    name_of = cache(shown_name)
    return {
        "object": module.object,
        "unit": module.unit,
        "total": module.share.total,
        "run": module.share.run,
        "unused_directives": module.unused_directives,
        "not_run": [_function_as_json(function, name_of) for function in module.not_run],
    }


def _function_as_json(function: Function, name_of: Callable[[SourceFile], str]) -> dict[str, object]:
    if function.declared is None:
        return {"function": function.name, "bytes": function.size}
    file, line = function.declared
    return measured({"function": function.name, "file": name_of(file), "line": line, "lines": function.size})


def as_lcov(report: Report) -> str:
    """A line is counted only the first time, so each has run 0 times or 1."""
    records = []
    for module in report.run.code:
        if module.unit is CodeUnit.LINES:
            records += [_lcov_record(module, file) for file in module.lines]
    return "".join(f"{line}\n" for record in records for line in record)


def _lcov_record(module: ModuleCode, file: SourceFile) -> list[str]:
    path = _absolute_path(file)
    if path.is_relative_to(Path.cwd()):
        # Coverage services match a path against the repository's files.
        path = path.relative_to(Path.cwd())
    starts, entered = [], []
    for function, has_run in module.functions.items():
        if function.declared and function.declared.file == file:
            starts.append(f"FN:{function.declared.number},{function.name}")
            entered.append(f"FNDA:{has_run:d},{function.name}")
    marks = module.lines[file]
    return [
        "TN:proberlib",
        f"SF:{one_line(str(path))}",
        *starts,
        *entered,
        f"FNF:{len(starts)}",
        f"FNH:{sum(line.startswith('FNDA:1') for line in entered)}",
        *(f"DA:{number},{has_run:d}" for number, has_run in marks.items()),
        f"LF:{len(marks)}",
        f"LH:{sum(marks.values())}",
        "end_of_record",
    ]
