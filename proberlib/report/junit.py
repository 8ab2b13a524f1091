"""A suite's results as JUnit XML, one test case per scenario."""

from __future__ import annotations

import re
from pathlib import Path
from xml.etree import ElementTree

from proberlib.scenario.result import Result

# XML 1.0 cannot hold these even as references.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _text(value: str) -> str:
    return _FORBIDDEN.sub(lambda match: ascii(match[0])[1:-1], value)


class JUnit:
    def __init__(self) -> None:
        self._cases: list[ElementTree.Element] = []

    def add(self, result: Result, objection: str | None) -> None:
        outcome = result.outcome
        case = ElementTree.Element(
            "testcase", classname="proberlib", name=_text(outcome.name), time=f"{outcome.duration_s:.3f}"
        )
        self._cases.append(case)
        output = _text(result.tail())
        if result.failed or objection:
            message = objection or outcome.line()
            ElementTree.SubElement(case, "failure", message=_text(message), type=outcome.status).text = output
            return
        if outcome.status == "skipped":
            ElementTree.SubElement(case, "skipped", message=_text(outcome.reason or ""))
        ElementTree.SubElement(case, "system-out").text = output

    def write(self, path: Path, failure: str | None = None) -> None:
        """`failure` is one of the suite as a whole, without which a CI system would show the file as green."""
        suite = ElementTree.Element("testsuite", name="proberlib")
        suite.extend(self._cases)
        if failure:
            case = ElementTree.SubElement(suite, "testcase", classname="proberlib", name="suite", time="0")
            ElementTree.SubElement(case, "failure", message=failure)
        counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
        suite.attrib |= {name: str(len(suite.findall(found))) for name, found in counted.items()}
        suite.set("time", f"{sum(float(case.attrib['time']) for case in suite):.3f}")
        root = ElementTree.Element("testsuites")
        root.append(suite)
        ElementTree.indent(root)
        path.parent.mkdir(parents=True, exist_ok=True)
        ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
