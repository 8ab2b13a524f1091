"""Line coverage: how much of each module ran, and whether that is enough for a verdict."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from proberlib.trace.code_map import CodeUnit, Function, SourceFile


@dataclass(frozen=True)
class ModuleCode:
    """What ran of one object, in all the servers of a hunt together."""

    object: str
    is_users_own: bool
    """The user loaded it to have it tested. A production conf also loads modules that it never uses."""
    unit: CodeUnit = CodeUnit.LINES
    lines: Mapping[SourceFile, Mapping[int, bool]] = field(default_factory=dict)
    """For each line that has code, whether it ran."""
    functions: Mapping[Function, bool] = field(default_factory=dict)
    unused_directives: Sequence[str] = ()
    has_served: bool = False
    """Whether any of its code ran for a request or a connection."""
    unknown: str | None = None
    """Why it could not be counted."""

    @property
    def _marks(self) -> list[bool]:
        if self.unit is CodeUnit.FUNCTIONS:
            return list(self.functions.values())
        return [has_run for marks in self.lines.values() for has_run in marks.values()]

    @property
    def share(self) -> Share:
        marks = self._marks
        return Share(sum(marks), len(marks), self.unit)

    @property
    def not_run(self) -> list[Function]:
        """The functions that were never entered, the largest first."""
        missed = [function for function, has_run in self.functions.items() if not has_run]
        return sorted(missed, key=lambda function: -function.size)


class Share(NamedTuple):
    run: int
    total: int
    unit: CodeUnit

    @property
    def percent(self) -> int:
        """Rounded down, so that 100 means all."""
        return math.floor(100 * self.run / max(1, self.total))

    def of(self, name: str) -> str:
        return f"{self.percent}% of {name} ({self.run} of {self.total} {self.unit})"


def tested(code: Sequence[ModuleCode]) -> list[ModuleCode]:
    """The modules that the verdict is about. Beside one with lines, one without is taken for a packaged helper."""
    own = [module for module in code if module.is_users_own] or list(code)
    return [module for module in own if module.unit is CodeUnit.LINES] or own


def lack_of_requests(code: Sequence[ModuleCode]) -> str | None:
    own = [module for module in code if module.is_users_own]
    if not own or any(module.has_served or module.unknown for module in own):
        return None
    names = " or ".join(module.object for module in own)
    return f"no request ran any code of {names}; use its directives in --location or in the conf"


def lack_of_coverage(code: Sequence[ModuleCode], min_coverage: float) -> list[str]:
    if not code:
        return ["--min-coverage needs a module whose lines can be counted, and none was loaded"]
    lacks = []
    for module in tested(code):
        share = module.share
        if module.unknown:
            lacks.append(f"--min-coverage cannot be checked for {module.object}: {module.unknown}")
        elif 100 * share.run < min_coverage * share.total:
            lacks.append(f"only {share.of(module.object)} ran, where --min-coverage asks for {min_coverage:g}%")
    return lacks
