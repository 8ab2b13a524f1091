"""What a code host says about each kind of bug, beside an alert of that kind."""

from __future__ import annotations

from typing import NamedTuple

from proberlib.verdict.findings import Kind


class _Rule(NamedTuple):
    short: str
    full: str
    advice: str


_RULES = {
    Kind.MEMORY: _Rule(
        "Memory is misused",
        "Memory was read or written outside its bounds, used after it was freed, or used before it was written.",
        "Compare the access with where the memory was allocated and freed. An ngx_str_t does not end in a NUL,"
        " and nothing in a request's pool outlives the request.",
    ),
    Kind.CRASH: _Rule(
        "A worker process dies",
        "A process of nginx died of a signal or exited, which drops every connection that it had.",
        "The marked line is where it died. If a call was made to fail, check what that call returns.",
    ),
    Kind.HANG: _Rule(
        "A worker process no longer returns to its event loop",
        "A worker loops or waits without end, so none of its clients is served.",
        "The marked line is within the loop or the wait. Look for an input with which it cannot end.",
    ),
    Kind.STUCK: _Rule(
        "A request waits, and nothing could end the wait",
        "A request was left open with no event or timer that could take it up again.",
        "See that every path, error paths too, finalizes the request or leaves a handler that will.",
    ),
    Kind.REPLY: _Rule(
        "A reply is cut short, badly framed or missing",
        "A client got a reply that breaks the protocol, or none at all.",
        "See that the headers agree with the body, and that only the reply's true end is marked as its last buffer.",
    ),
    Kind.LOCK: _Rule(
        "A shared zone is changed without its lock",
        "A slab function that needs the zone's lock was called without it, so two workers can corrupt the zone.",
        "Hold the zone's mutex around the call, or call the function whose name lacks _locked.",
    ),
    Kind.BLOCKING: _Rule(
        "A call blocks the event loop",
        "A worker sleeps, resolves a name or waits for a socket or a child, and all of its clients wait with it.",
        "Use nginx's timers, resolver and events instead, or move the call to a thread pool.",
    ),
    Kind.LEAK: _Rule(
        "Something is taken again and again, and never given back",
        "Memory, descriptors, timers or the like grow for as long as an operation is repeated.",
        "The marked line takes it. Give it back on every path, or tie it to a pool with a cleanup handler.",
    ),
}


def rules() -> list[dict[str, object]]:
    return [_described(kind, _RULES[kind]) for kind in Kind]


def _described(kind: Kind, rule: _Rule) -> dict[str, object]:
    return {
        "id": kind.value,
        "name": kind.words.title().replace(" ", ""),
        "shortDescription": {"text": rule.short},
        "fullDescription": {"text": rule.full},
        "help": {"text": f"{rule.advice} To let a cause pass, give its id to --accept."},
        "defaultConfiguration": {"level": "error"},
        # Each result was seen to happen.
        "properties": {"precision": "very-high", "problem.severity": "error", "tags": ["reliability"]},
    }
