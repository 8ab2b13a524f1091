"""The flags for a hunt's report files, and the end of a hunt: print, write, and give the exit status."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from proberlib.hunting.results import Report
from proberlib.report import blocks, hunt_text
from proberlib.report.files import claim_reports, write_reports
from proberlib.suites.results import SuiteReport

NO_VERDICT = 2
_STATUS = {"clean": 0, "leak": 1, "inconclusive": NO_VERDICT}
# Each is a flag, and a module report/hunt_NAME.py with `render`.
_FORMATS = {
    "json": "also write the report as JSON",
    "html": "also write one page, with the source of each cause and a plot of what grew",
    "junit": "also write JUnit XML",
    "sarif": "also write SARIF, from which a code host marks the line in a pull request",
}


def add_arguments(parser: argparse.ArgumentParser, *formats: str) -> None:
    add = parser.add_argument_group("the report").add_argument
    add("--show-contents", action="store_true", help="quote text from leaked memory, which may hold secrets")
    for name in formats:
        add(f"--{name}", metavar="FILE", help=_FORMATS[name])


class Reports:
    """Make it before the work, so that a bad path costs no hunt. SARIF blames the first of `inputs` by default."""

    def __init__(self, args: argparse.Namespace, inputs: Sequence[str] = ()) -> None:
        self._paths = {name: Path(path) for name in _FORMATS if (path := getattr(args, name, None)) is not None}
        self._inputs = inputs
        self._prints_tap = getattr(args, "tap", False)
        claim_reports(self._paths)

    def deliver(self, report: Report) -> int:
        if self._prints_tap and isinstance(report, SuiteReport):
            print(blocks.as_tap(report, hunt_text.render(report)), flush=True)
        else:
            print(hunt_text.render(report, colour=sys.stdout.isatty()), flush=True)
        write_reports({path: self._render(name, report) for name, path in self._paths.items()})
        return _STATUS[report.verdict]

    def _render(self, name: str, report: Report) -> str:
        render = importlib.import_module(f"proberlib.report.hunt_{name}").render
        return str(render(report, next(iter(self._inputs), "nginx.conf")) if name == "sarif" else render(report))
