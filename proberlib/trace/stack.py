"""What the tracer hands back. Reports import this, so it loads nothing else of the tracer."""

from __future__ import annotations

import os
import re
from typing import Literal, NamedTuple

from proberlib.errors import ProberError

# "module" is an object that load_module brought in; "script" is a line of Lua.
ObjectKind = Literal["nginx", "module", "library", "script"]
_SOURCE_OF_NGINX = re.compile(r"(^|/)src/(core|event|http|mail|stream|os|misc)/|^/usr/include/")


class Untraceable(ProberError):
    """This server cannot be traced. The message is one line that says why."""


class Frame(NamedTuple):
    object: str
    """The file name of the executable or shared object, with no folder."""
    offset: int
    """From the start of that object. For a caller, it lies within the call instruction."""
    function: str | None = None
    file: str | None = None
    """As the compiler was given it, which is usually relative."""
    line: int | None = None
    source: str | None = None
    """The absolute path that `file` had at the time of the build."""
    object_kind: ObjectKind = "library"
    line_in_function: int | None = None
    """Counted from the line that declares the function."""
    lasting_name: str = ""
    """What ids are made of, where that is not `function`. For C++ it is the name as the file has it. For a line of Lua
    it is what tells that from any other, in every checkout and after edits elsewhere. It is never shown."""


# Innermost first. Frames that the compiler inlined share their offset with the function that holds them.
Stack = tuple[Frame, ...]


def owner(stack: Stack) -> str:
    """The innermost dynamic module, else nginx. Where Lua is built into nginx, the Lua file takes nginx's place."""
    modules = [frame.object for frame in stack if frame.object_kind == "module"]
    if modules:
        return modules[0]
    if script := calling_script(stack):
        return os.path.basename(script.file or script.object)
    return "nginx"


def is_source_of_a_module(file: str) -> bool:
    """In a static build, only the source file tells a module's code from nginx's and the system's."""
    return not _SOURCE_OF_NGINX.search(file)


def calling_script(stack: Stack) -> Frame | None:
    """The innermost line of Lua, unless it called into nginx or a module, whose code then answers for itself."""
    caller = next((frame for frame in stack if frame.object_kind != "library"), None)
    return caller if caller and caller.object_kind == "script" else None


class Leak(NamedTuple):
    """What was taken at one stack and never given back."""

    resource: str
    """A singular noun: "heap block", "descriptor", "pool allocation", "timer", "request" and so on."""
    stack: Stack
    taken: int
    size: int | None = None
    """The bytes that were asked for, all together. None for a resource that has no size."""
    detail: str = ""
    """Which kind of that resource, such as a descriptor's file or a zone's name."""
    is_within_request: bool = False
    """It piles up while one request lasts, and is given back at its end. No count goes with that."""
    is_at_the_mistake: bool = False
    """The stack is that of the mistake itself, so it is one bug whichever call had to fail to bring it about."""
    handler: Stack = ()
    """For a request: the call of the handler that had it. An `accept` list may hold the id that is made of this."""


class Halt(NamedTuple):
    """Where a process died, hangs or did what it must not do.

    For a stuck request or a broken reply, it is the last module code that the request passed.
    """

    kind: Literal["crash", "hang", "stuck", "reply", "memory", "lock", "blocking"]
    stack: Stack
    signal: str | None = None
    """Such as "SIGSEGV". None for a hang, and for a process that exited of its own accord."""
    address: int | None = None
    """The address whose use raised the signal."""
    detail: str = ""
    """Unless a process died or is busy: what the client saw, or what was done wrong."""
    is_owner_unknown: bool = False
    allocated: Stack = ()
    """For a misuse of memory: where that memory was taken."""
    freed: Stack = ()
    mistake: Stack = ()
    """For a misuse of memory: whichever of the three stacks shows what a module did. Empty if none does."""
