"""The doctor's findings, as text for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from proberlib.report.tap import one_line
from proberlib.server.checkup import Finding

_WIDTH = 100
_MARGIN = 20


def describe(finding: Finding) -> str:
    label = f"{'FAIL' if finding.state == 'fail' else finding.state:<6}{finding.subject}"
    lines = [
        line
        for text in finding.detail.splitlines()
        for line in textwrap.wrap(one_line(text), _WIDTH - _MARGIN, break_long_words=False, break_on_hyphens=False)
    ]
    # Never wrapped, so that a command in it can be copied.
    lines += [f"cure: {finding.cure}"] if finding.cure else []
    return label.ljust(_MARGIN) + f"\n{' ' * _MARGIN}".join(lines)


def conclusion(findings: Sequence[Finding]) -> str:
    states = [finding.state for finding in findings]
    if "fail" in states:
        return "Not ready: scenarios and hunts need the cure for each FAIL."
    gaps = states.count("gap")
    return f"Ready to run scenarios and hunts, with {gaps or 'no'} gap{'' if gaps == 1 else 's'}."
