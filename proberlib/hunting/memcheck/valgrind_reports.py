"""Reads the XML of valgrind's memcheck. The process may still run, so the document need not be whole."""

from __future__ import annotations

import re
from dataclasses import replace
from xml.etree.ElementTree import Element, fromstring

from proberlib.hunting.memcheck.complaints import Act, Complaint, GivenFrame, Spot

_ENTRY = re.compile(r"<(error|fatal_signal)>.*?</\1>", re.DOTALL)
_ACTS = {
    "InvalidRead": Act.READ,
    "InvalidWrite": Act.WRITE,
    "InvalidFree": Act.FREE,
    "UninitCondition": Act.BRANCH_ON_UNWRITTEN,
    "UninitValue": Act.FOLLOW_UNWRITTEN,
    "SyscallParam": Act.PASS_UNWRITTEN,
}
_BLOCK = re.compile(r"bytes (inside|after|before) a block of size ([\d,]+) (alloc|free)'d")
_SPOTS = {"inside": Spot.INSIDE, "after": Spot.PAST, "before": Spot.BEFORE}


def parse(text: str) -> list[Complaint]:
    complaints: list[Complaint] = []
    for entry in _ENTRY.finditer(text):
        element = fromstring(entry[0])
        if element.tag == "fatal_signal":
            complaints.append(_crash(element))
        elif act := _ACTS.get(element.findtext("kind", "")):
            complaints.append(_misuse(act, element))
    return complaints


def _crash(element: Element) -> Complaint:
    address = int(text, 16) if (text := element.findtext("siaddr")) else None
    return Complaint(Act.CRASH, _stack(element.find("stack")), name=element.findtext("signame", ""), address=address)


def _misuse(act: Act, element: Element) -> Complaint:
    what = element.findtext("what", "")
    complaint = Complaint(act, _stack(element.find("stack")))
    if size := re.match(r"Invalid \w+ of size (\d+)", what):
        complaint = replace(complaint, size=int(size[1]))
    elif call := re.match(r"Syscall param (?:socketcall\.)?(\w+)", what):
        complaint = replace(complaint, name=call[1])
        if "unaddressable" in what:
            complaint = replace(complaint, act=Act.WRITE if re.match("p?read|recv", call[1]) else Act.READ)

    # Each further stack follows the sentence that says what it is.
    sentence = ""
    for child in element:
        if child.tag == "auxwhat":
            sentence = child.text or ""
        elif child.tag == "stack" and sentence:
            complaint = _with_stack(complaint, sentence, _stack(child))
    return complaint


def _with_stack(complaint: Complaint, sentence: str, stack: list[GivenFrame]) -> Complaint:
    if complaint.act.uses_unwritten:
        # The block that holds such bytes now may have only a copy of them.
        if not sentence.startswith("Uninitialised value was created"):
            return complaint
        return replace(complaint, allocated=stack, variable="a local variable" if "stack" in sentence else "")
    block = _BLOCK.search(sentence)
    if not block:
        return replace(complaint, allocated=stack)
    complaint = replace(complaint, block_size=int(block[2].replace(",", "")))
    if block[3] == "free":
        return replace(complaint, spot=Spot.FREED, freed=stack)
    return replace(complaint, spot=_SPOTS[block[1]], allocated=stack)


def _stack(element: Element | None) -> list[GivenFrame]:
    if element is None:
        return []
    stack = []
    for frame in element.iter("frame"):
        line = int(text) if (text := frame.findtext("line")) else None
        path, function, file = map(frame.findtext, ("obj", "fn", "file"))
        stack.append(GivenFrame(int(frame.findtext("ip", "0"), 16), path, None, function, file, line))
    return stack
