"""Reads the reports of AddressSanitizer, as gcc's and clang's runtimes write them."""

from __future__ import annotations

import re
from dataclasses import replace

from proberlib.hunting.memcheck.complaints import Act, Complaint, GivenFrame, Spot

_REPORT = re.compile(r"ERROR: AddressSanitizer: (?:attempting )?([\w-]+)(.*?)^SUMMARY: ", re.DOTALL | re.MULTILINE)
_FRAME = re.compile(
    r" +#\d+ (?P<address>0x[0-9a-f]+) +(?:in (?P<function>[^ (]+).*? )?"
    r"(?:\((?P<path>/.*?)\+(?P<offset>0x[0-9a-f]+)\)|(?P<file>\S+?):(?P<line>\d+)(?::\d+)?|\(.*\)|\S+)"
    r"(?: \(BuildId: \w+\))? *$"
)
_STACK = re.compile(r"(?:^ +#\d+ .*\n)+", re.MULTILINE)
_ACCESS = re.compile(r"^(READ|WRITE) of size (\d+)", re.MULTILINE)
_LOCATED = re.compile(
    r"is located \d+ bytes (?P<side>inside of|to the right of|after|to the left of|before) "
    r"(?:(?P<size>\d+)-byte region|global variable '(?P<global>[^']*)')"
)
_LOCAL = re.compile(r"'([^']*)'[^'\n]* <== Memory access at offset \d+ (?:partially )?(underflows|overflows|is inside)")
_RUNTIME = re.compile(r"/libasan|/libclang_rt|interceptor_")
_SPOTS = {
    **dict.fromkeys(("to the right of", "after", "overflows"), Spot.PAST),
    **dict.fromkeys(("to the left of", "before", "underflows"), Spot.BEFORE),
    **dict.fromkeys(("inside of", "is inside"), Spot.INSIDE),
}
_SIGNALS = {"stack-overflow": "SIGSEGV", **{name: f"SIG{name}" for name in ("SEGV", "BUS", "FPE", "ILL", "ABRT")}}


def parse(text: str) -> list[Complaint]:
    """A report that is not yet whole is left out."""
    return [_complaint(kind, body) for kind, body in _REPORT.findall(text)]


def _complaint(kind: str, body: str) -> Complaint:
    stack = _stack_after("", body)
    if kind in _SIGNALS:
        address = re.match(r" on (?:unknown )?address (0x[0-9a-f]+)", body)
        return Complaint(Act.CRASH, stack, name=_SIGNALS[kind], address=int(address[1], 16) if address else None)

    allocated, freed = _stack_after("allocated by thread", body), _stack_after("freed by thread", body)
    complaint = Complaint(Act.OTHER, stack, allocated=allocated, freed=freed, name=kind)
    if kind in ("free", "double-free"):
        complaint = replace(complaint, act=Act.FREE)
    elif access := _ACCESS.search(body):
        complaint = replace(complaint, act=Act[access[1]], size=int(access[2]))

    if located := _LOCATED.search(body):
        spot = Spot.FREED if freed else _SPOTS[located["side"]]
        # Of a call such as memcpy, ASan gives the whole size, though only the last bytes may lie past the end.
        if spot is Spot.PAST and stack and _RUNTIME.search(stack[0].path or stack[0].function or ""):
            spot = Spot.INSIDE
        if located["global"]:
            return replace(complaint, spot=spot, variable=f"the variable `{located['global']}`")
        return replace(complaint, spot=spot, block_size=int(located["size"]))
    if local := _LOCAL.search(body):
        spot = Spot.FREED if kind.startswith("stack-use-after") else _SPOTS[local[2]]
        return replace(complaint, spot=spot, variable=f"the local variable `{local[1]}`")
    return complaint


def _stack_after(heading: str, body: str) -> list[GivenFrame]:
    start = body.find(heading)
    if start < 0 or not (lines := _STACK.search(body, start)):
        return []
    stack = []
    for frame in filter(None, map(_FRAME.match, lines[0].splitlines())):
        offset = int(frame["offset"], 16) if frame["offset"] else None
        line = int(frame["line"]) if frame["line"] else None
        stack.append(
            GivenFrame(int(frame["address"], 16), frame["path"], offset, frame["function"], frame["file"], line)
        )
    return stack
