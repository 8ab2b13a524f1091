"""Says in plain words what a checker has complained of."""

from __future__ import annotations

import re
from itertools import takewhile

from proberlib.hunting.memcheck.complaints import Act, Complaint, Spot
from proberlib.probe.evidence import counted
from proberlib.trace.stack import Stack

_POOL_FUNCTIONS = re.compile(r"ngx_p(?:[nc]?alloc\w*|memalign)")
_EVENT_LISTS = re.compile(r"ngx_(?:rbtree_insert_timer_value|event_(?:\w+_timers?\w*|process_posted))")
_C_STRINGS = re.compile(
    r"_*(?:str(?:len|cmp|casecmp|r?chr|chrnul|str|cpy|cat|dup|c?spn|pbrk|tol|toll)|stpcpy|r?index|ato[il])(?:_chk)?"
)


def in_words(complaint: Complaint, stack: Stack, allocated: Stack, freed: Stack) -> str:
    """`allocated` still has the allocator's own frames."""
    noun = _noun(complaint, allocated)
    match complaint.act:
        case Act.BRANCH_ON_UNWRITTEN if called := _string_function(stack):
            return f"{called} runs on into unwritten memory of {noun}, since its string has no final NUL"
        case Act.BRANCH_ON_UNWRITTEN:
            return f"branch on unwritten memory of {noun}"
        case Act.FOLLOW_UNWRITTEN:
            return f"unwritten memory of {noun} is used as a pointer or an index"
        case Act.PASS_UNWRITTEN if "ngx_http_write_filter" in _names(stack):
            return f"unwritten memory of {noun} is sent to a client"
        case Act.PASS_UNWRITTEN:
            return f"unwritten memory of {noun} is written out by {complaint.name}"
        case Act.FREE if complaint.spot is Spot.FREED:
            return f"double free of {noun}"
        case Act.FREE:
            return "free of an address that malloc did not return"
        case Act.OTHER:
            return f"ASan reports {complaint.name}"
    if complaint.spot is Spot.FREED:
        return f"use after free: {_use_of_freed(complaint, stack, noun, allocated, freed)}"
    return _out_of_bounds(complaint, stack, noun)


def walks_events(stack: Stack) -> bool:
    """Whether nginx was going through its timers or its posted events."""
    return any(map(_EVENT_LISTS.fullmatch, _names(_below_modules(stack[:2]))))


def _below_modules(stack: Stack) -> Stack:
    return tuple(takewhile(lambda frame: frame.object_kind != "module", stack))


def _names(stack: Stack) -> list[str]:
    return [frame.function or "" for frame in stack]


def _noun(complaint: Complaint, allocated: Stack) -> str:
    if complaint.variable:
        return complaint.variable
    names = _names(_below_modules(allocated[:5]))
    if "ngx_create_pool" in names:
        return "a pool"
    noun = "a pool allocation" if any(map(_POOL_FUNCTIONS.fullmatch, names)) else "a heap block"
    if complaint.block_size is None:
        return noun
    return f"{noun} of {counted(complaint.block_size, 'byte')}"


def _access(complaint: Complaint) -> str:
    verb = complaint.act.name.lower()
    return f"{verb} of {counted(complaint.size, 'byte')}" if complaint.size else verb


def _use_of_freed(complaint: Complaint, stack: Stack, noun: str, allocated: Stack, freed: Stack) -> str:
    text = f"{_access(complaint)} in {noun}"
    if walks_events(stack):
        text = f"an event is still pending in {noun}"
    if "ngx_http_free_request" not in _names(freed):
        return text
    if "ngx_http_create_request" in _names(allocated) and stack and stack[0].object_kind == "nginx":
        return "nginx goes on with a request that has ended, as after a second finalize"
    return f"{text}, after its request has ended"


def _out_of_bounds(complaint: Complaint, stack: Stack, noun: str) -> str:
    access = _access(complaint)
    if complaint.spot is Spot.NOWHERE:
        return f"{access} outside any allocation"
    if complaint.spot is Spot.BEFORE:
        return f"{access} before the start of {noun}"
    if complaint.act is Act.READ and (called := _string_function(stack)):
        return f"read past {noun} by {called}, since its string has no final NUL"
    if complaint.spot is Spot.INSIDE:
        return f"{access} that runs past the end of {noun}"
    return f"{access} past {noun}"


def _string_function(stack: Stack) -> str | None:
    if stack and stack[0].object_kind == "library" and _C_STRINGS.fullmatch(stack[0].function or ""):
        return stack[0].function
    return None
