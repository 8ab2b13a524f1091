"""Results as JUnit XML."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple
from xml.etree import ElementTree

# XML 1.0 cannot hold these even as references.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class TestCase(NamedTuple):
    name: str
    seconds: float = 0.0
    state: Literal["passed", "failure", "error", "skipped"] = "passed"
    message: str = ""
    output: str = ""
    type: str = ""
    """What sort of failure or error it is."""


def render(cases: Iterable[TestCase]) -> str:
    suite = ElementTree.Element("testsuite", name="proberlib")
    suite.extend([_element(case) for case in cases])
    counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(found))) for name, found in counted.items()}
    suite.set("time", f"{sum(float(case.attrib['time']) for case in suite):.3f}")
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return "<?xml version='1.0' encoding='utf-8'?>\n" + ElementTree.tostring(root, encoding="unicode")


def _element(case: TestCase) -> ElementTree.Element:
    element = ElementTree.Element("testcase", classname="proberlib", name=_text(case.name), time=f"{case.seconds:.3f}")
    if case.state != "passed":
        detail = ElementTree.SubElement(element, case.state)
        if case.type:
            detail.set("type", case.type)
        detail.set("message", _text(case.message))
    if case.state in ("passed", "skipped"):
        detail = ElementTree.SubElement(element, "system-out")
    detail.text = _text(case.output)
    return element


def _text(value: str) -> str:
    return _FORBIDDEN.sub(lambda match: ascii(match[0])[1:-1], value)
