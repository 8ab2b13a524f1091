"""The doctor's diagnoses, as text for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from proberlib.server.checkup import Diagnosis
from proberlib.text import one_line

_WIDTH = 100
_MARGIN = 20
_MARKS = {"ok": "ok", "gap": "gap", "fail": "FAIL"}


def describe(diagnosis: Diagnosis) -> str:
    label = f"{_MARKS[diagnosis.state]:<6}{diagnosis.subject}"
    lines = [
        line
        for text in diagnosis.detail.splitlines()
        for line in textwrap.wrap(one_line(text), _WIDTH - _MARGIN, break_long_words=False, break_on_hyphens=False)
    ]
    if diagnosis.cure:
        # It is never wrapped, so that a command in it can be copied.
        lines.append(f"cure: {diagnosis.cure}")
    return label.ljust(_MARGIN) + f"\n{' ' * _MARGIN}".join(lines)


def conclusion(diagnoses: Sequence[Diagnosis]) -> str:
    states = [diagnosis.state for diagnosis in diagnoses]
    if "fail" in states:
        return "Not ready: scenarios and hunts need the cure for each FAIL."
    gaps = states.count("gap")
    if gaps == 1:
        return "Ready to run scenarios and hunts, with 1 gap."
    return f"Ready to run scenarios and hunts, with {gaps or 'no'} gaps."
