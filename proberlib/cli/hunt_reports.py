"""The flags for a hunt's report files, and the end of a hunt: print, write, and give the exit status."""

from __future__ import annotations

import argparse
import html
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from proberlib.report import cases, code, hunt_json, hunt_text
from proberlib.report.files import claim_reports, write_reports
from proberlib.verdict.report import Report, Verdict

NO_VERDICT = Verdict.INCONCLUSIVE.exit_code()
_FORMATS = {
    "json": "also write the report as JSON",
    "html": "also write one page, with the source of each cause and a plot of what grew",
    "junit": "also write JUnit XML",
    "sarif": "also write SARIF, from which a code host marks the line in a pull request",
    "lcov": "also write the lines that ran as an lcov tracefile, for a coverage service",
}


def add_arguments(parser: argparse.ArgumentParser, *formats: str) -> None:
    add = parser.add_argument_group("the report").add_argument
    add("--show-contents", action="store_true", help="show what may be secret: leaked text, and the values in requests")
    for name in formats:
        add(f"--{name}", metavar="FILE", help=_FORMATS[name])


class Reports:
    """Make it before the work, so that a bad path costs no hunt. SARIF blames the first of `inputs` by default."""

    def __init__(self, args: argparse.Namespace, inputs: Sequence[str] = ()) -> None:
        self._paths = {name: Path(path) for name in _FORMATS if (path := getattr(args, name, None)) is not None}
        self._inputs = inputs
        self._prints_tap = getattr(args, "tap", False)
        self.root: Path | None = None
        """The folder that stands for a container's root. It is cut from every path, whatever found that path."""
        self.secrets: Mapping[str, str] = {}
        """The variables of a template whose values no output may show."""
        claim_reports(self._paths)

    def deliver(self, report: Report) -> int:
        if self._prints_tap:
            text = cases.as_tap(report, hunt_text.render(report))
        else:
            text = hunt_text.render(report, colour=sys.stdout.isatty())
        print(self.as_shown(text), flush=True)
        write_reports({path: self.as_shown(self._render(name, report)) for name, path in self._paths.items()})
        return report.verdict.exit_code()

    def as_shown(self, text: str) -> str:
        for name, value in self.secrets.items():
            for form in value, json.dumps(value)[1:-1], html.escape(value):
                text = text.replace(form, f"${{{name}}}")
        if not self.root:
            return text
        # A path may have been made relative to the working directory.
        for start in reversed(self.root.parent.parents):
            for path in self.root, self.root.relative_to(start):
                text = text.replace(f"{path}/", "/")
        return text

    def _render(self, name: str, report: Report) -> str:
        if name == "json":
            return hunt_json.render(report)
        if name == "junit":
            return cases.as_junit(report)
        if name == "lcov":
            return code.as_lcov(report)
        # What these two formats need takes long to load.
        if name == "sarif":
            from proberlib.report import hunt_sarif

            return hunt_sarif.render(report, next(iter(self._inputs), "nginx.conf"))
        from proberlib.report import hunt_html

        return hunt_html.render(report)
