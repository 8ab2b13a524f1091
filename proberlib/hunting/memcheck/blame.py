"""Decides whether a checker's complaint is a bug, and whose it is. It touches no server.

Not every complaint is a bug. PCRE's JIT, LuaJIT and OpenSSL read whole words at the end of a string, and nginx hands
the kernel structures with unwritten padding. So a wide read by a library does not count, and unwritten memory counts
only if a module took it or used it.

The module that is to blame need not be the one that trips. A filter lies on the stack of every reply, and any
`ngx_add_timer` may be the first to touch another module's dead event. So a module on a stack is proof only if it did
the thing itself, or had one of nginx's plain helpers do it, such as `ngx_sprintf` or `ngx_create_temp_buf`.
"""

from __future__ import annotations

import os
import re
from itertools import dropwhile, takewhile
from typing import NamedTuple

from proberlib.hunting.memcheck import headlines
from proberlib.hunting.memcheck.complaints import Act, Complaint, Spot
from proberlib.hunting.memcheck.naming import GENERATED_CODE, Namer
from proberlib.trace.stack import Frame, Halt, Stack

_CHECKERS = ("vgpreload", "libasan", "libclang_rt")
_C_LIBRARY = ("libc.so", "libc-2.")
_INTERCEPTOR = re.compile(r"^_*interceptor_(?:trampoline_)?")
_HEADERS = re.compile(r"ngx_(?:string|array|list|event_timer)\.h")
# Through these, nginx goes on with work of its own, on memory that the caller may know nothing of.
_NOT_HELPERS = re.compile(r"ngx_(?:(?:http|stream|mail|event|rbtree)_\w+|\w+_chain|conf_parse|destroy_pool)")
_WRITING_CALLS = ("write", "writev", "send", "sendto")


class Misuse(NamedTuple):
    halt: Halt
    complaint: Complaint

    @property
    def is_fatal(self) -> bool:
        """Whether the process can no longer be trusted, so that whatever it does next may only follow from this."""
        return self.complaint.act in (Act.CRASH, Act.FREE) or self.complaint.spot is Spot.FREED

    @property
    def is_harmless_read(self) -> bool:
        return self.complaint.act is Act.READ and not self.is_fatal


class NeedsOrigins(Exception):
    """Unwritten memory was used, and whether that is a bug depends on who took it. The checker did not say."""


def judge(complaint: Complaint, namer: Namer, *, knows_origins: bool) -> Misuse | None:
    """None if it is no bug. Raises NeedsOrigins."""
    stack = _tidied(namer.stack(complaint.stack))
    if complaint.act is Act.CRASH:
        return Misuse(Halt("crash", stack, complaint.name, complaint.address), complaint)
    if _is_noise(complaint, stack):
        return None
    if complaint.act.uses_unwritten and not knows_origins:
        raise NeedsOrigins

    taken = _tidied(namer.stack(complaint.allocated))
    allocated, freed = _from_caller(taken), _from_caller(_tidied(namer.stack(complaint.freed)))
    mistake = _mistake(complaint, stack, allocated, freed)
    if complaint.act.uses_unwritten and not mistake:
        return None
    detail = headlines.in_words(complaint, stack, taken, freed)
    halt = Halt("memory", stack, detail=detail, allocated=allocated, freed=freed, mistake=mistake)
    has_bystanders = not mistake and any(frame.object_kind == "module" for frame in stack)
    return Misuse(halt._replace(is_owner_unknown=has_bystanders), complaint)


def _is_checker(frame: Frame) -> bool:
    return frame.object.startswith(_CHECKERS) or bool(_INTERCEPTOR.match(frame.function or ""))


def _is_c_library(frame: Frame) -> bool:
    return frame.object.startswith(_C_LIBRARY)


def _tidied(stack: Stack) -> Stack:
    """The checker's own frames become the one function of the C library that they stand in for."""
    checker = list(takewhile(_is_checker, stack))
    rest = [frame for frame in stack[len(checker) :] if not _is_from_a_header(frame)]
    if not checker:
        return tuple(rest)
    name = _INTERCEPTOR.sub("", checker[-1].function or "").partition("@")[0]
    return (Frame("libc.so.6", 0, name or None), *rest)


def _is_from_a_header(frame: Frame) -> bool:
    """The compiler puts a wrapper such as the fortified `memcpy` into a module's own code."""
    file = frame.file or ""
    return file.startswith("/usr/include/") or bool(_HEADERS.fullmatch(os.path.basename(file)))


def _actor(stack: Stack) -> Frame | None:
    return next(dropwhile(_is_c_library, stack), None)


def _is_noise(complaint: Complaint, stack: Stack) -> bool:
    actor = _actor(stack)
    if complaint.act is Act.PASS_UNWRITTEN:
        # What a module writes by itself is mostly a structure, with its padding, for another process of its own.
        caller = next((frame for frame in stack if frame.object_kind != "library"), None)
        return complaint.name not in _WRITING_CALLS or caller is None or caller.object_kind != "nginx"
    if complaint.act.uses_unwritten:
        return actor is None or actor.object_kind == "library"
    is_wide_read = complaint.act is Act.READ and (complaint.size or 0) > 1 and complaint.spot is not Spot.FREED
    is_checked_call = bool(stack) and _is_c_library(stack[0]) and stack[0].offset == 0
    return is_wide_read and bool(stack) and stack[0].object_kind == "library" and not is_checked_call


def _own_part(stack: Stack) -> Stack:
    """The stack from the module that did the thing, by itself or through a helper. Empty if none did."""
    called = list(takewhile(lambda frame: frame.object_kind != "module", stack))
    # What Lua does with memory is the script's doing, and not that of the module which runs it.
    if any(frame.object == GENERATED_CODE or frame.object.startswith("libluajit") for frame in called):
        return ()
    in_nginx = [frame for frame in called if frame.object_kind == "nginx"]
    if in_nginx and (not in_nginx[-1].function or any(_NOT_HELPERS.fullmatch(one.function or "") for one in in_nginx)):
        return ()
    return stack[len(called) :]


def _from_caller(stack: Stack) -> Stack:
    """Without the allocator's frames. It begins with a module's only if that module asked for the memory itself."""
    actor = _actor(stack)
    if actor and actor.object_kind != "library" and (own := _own_part(stack)):
        return own
    return tuple(dropwhile(_is_allocator, stack))


def _is_allocator(frame: Frame) -> bool:
    name = frame.function or ""
    return _is_c_library(frame) or name in ("ngx_alloc", "ngx_memalign", "ngx_pmemalign")


def _is_own(stack: Stack) -> bool:
    return bool(stack) and stack[0].object_kind == "module"


def _mistake(complaint: Complaint, stack: Stack, allocated: Stack, freed: Stack) -> Stack:
    if complaint.act.uses_unwritten:
        actor = _actor(stack)
        if allocated and allocated[0].object_kind == "library":
            return ()
        if _is_own(allocated) and not (actor and actor.object_kind == "module"):
            return allocated
    if own := _own_part(stack):
        return own
    if complaint.act is Act.FREE and _is_own(freed):
        return freed
    if _is_own(allocated):
        return allocated
    if complaint.spot is Spot.FREED and not headlines.walks_events(stack):
        # A module has handed nginx a dead request, or has ended one that nginx was not done with.
        for suspect in stack, freed:
            if rest := tuple(dropwhile(lambda frame: frame.object_kind != "module", suspect)):
                return rest
    return ()
