"""A suite's results as JUnit XML, one test case per scenario."""

from __future__ import annotations

import re
from collections import deque
from pathlib import Path
from xml.etree import ElementTree

from proberlib.scenario.result import Result

_OUTPUT_LINES = 500
# XML 1.0 cannot hold these even as references.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _text(value: str) -> str:
    return _FORBIDDEN.sub(lambda match: ascii(match[0])[1:-1], value)


class JUnit:
    def __init__(self) -> None:
        self._suite = ElementTree.Element("testsuite", name="proberlib")

    def add(self, result: Result, forbidden_skip: str | None) -> None:
        outcome = result.outcome
        case = ElementTree.SubElement(
            self._suite, "testcase", classname="proberlib", name=_text(outcome.name), time=f"{outcome.duration_s:.3f}"
        )
        output = _text("\n".join(deque(result.lines(), _OUTPUT_LINES)))
        if result.failed or forbidden_skip is not None:
            message = outcome.line() if result.failed else f"skipped but not allowlisted: {forbidden_skip}"
            ElementTree.SubElement(case, "failure", message=_text(message), type=outcome.status).text = output
            return
        if outcome.status == "skipped":
            ElementTree.SubElement(case, "skipped", message=_text(outcome.reason or ""))
        ElementTree.SubElement(case, "system-out").text = output

    def add_failure(self, name: str, message: str) -> None:
        case = ElementTree.SubElement(self._suite, "testcase", classname="proberlib", name=name, time="0")
        ElementTree.SubElement(case, "failure", message=message)

    def write(self, path: Path) -> None:
        counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
        self._suite.attrib |= {name: str(len(self._suite.findall(found))) for name, found in counted.items()}
        self._suite.set("time", f"{sum(float(case.attrib['time']) for case in self._suite):.3f}")
        root = ElementTree.Element("testsuites")
        root.append(self._suite)
        ElementTree.indent(root)
        path.parent.mkdir(parents=True, exist_ok=True)
        ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
