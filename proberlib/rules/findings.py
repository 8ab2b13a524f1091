"""What one case has to say."""

from __future__ import annotations

from collections.abc import Iterable


class Findings:
    def __init__(self, *, verbose: bool = False) -> None:
        self.failed = False
        self.diagnostics: list[str] = []
        self.evidence: list[str] = []
        """What a leak left behind. It may differ from run to run, so it stays out of the TAP."""
        self._verbose = verbose

    def fail(self, *diagnostics: str) -> None:
        self.fail_each(diagnostics)

    def fail_each(self, diagnostics: Iterable[str], prefix: str = "") -> None:
        for diagnostic in diagnostics:
            self.failed = True
            self.diagnostics.append(prefix + diagnostic)

    def remark(self, text: str) -> None:
        if self._verbose:
            self.diagnostics.append(text)
