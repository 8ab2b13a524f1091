"""Running cases and printing their TAP. It holds no timing, so two runs can be compared byte for byte."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from proberlib.rules.model import Case
from proberlib.rules.runner import Runner, Settings
from proberlib.text import printable


def run_cases(cases: Sequence[Case], settings: Settings, tap: BinaryIO, evidence: BinaryIO) -> int:
    """Returns how many cases failed, `xfail` cases aside."""
    runner = Runner(cases, settings)
    _write(tap, [f"1..{len(cases)}"])
    failed = 0
    for number, case in enumerate(cases, 1):
        findings = runner.run(case)
        failed += findings.failed and case.xfail is None
        result = f"{'not ok' if findings.failed else 'ok'} {number} - {_description(case.name)}"
        if case.xfail is not None:
            result += f" # TODO {_description(case.xfail)}".rstrip()
        _write(tap, [*(f"# {printable(line)}" for line in findings.diagnostics), result])
        _write(evidence, (f"#   {line}" for line in findings.evidence))
    if failed:
        _write(tap, [f"# {failed} of {len(cases)} cases failed"])
    return failed


def _description(text: str) -> str:
    """A name stays a name: `# TODO` in one would hide its failure from a TAP reader."""
    text = re.sub(r"(?i)(\\*)#(?=\s*(skip|todo))", r"\1\1\\#", text)
    return re.sub(r"[\x00-\x08\x0a-\x1f\x7f]", lambda control: printable(control[0]), text)


def _write(stream: BinaryIO, lines: Iterable[str]) -> None:
    stream.write("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
    stream.flush()
