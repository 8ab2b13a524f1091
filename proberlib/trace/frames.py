"""Turns the places on a stack into frames with names and lines."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import dropwhile
from pathlib import Path

from proberlib.probe import symbols
from proberlib.trace.cxx_names import readable
from proberlib.trace.dwarf import debug_file
from proberlib.trace.lines import Line, lines_at
from proberlib.trace.stack import Frame, Stack
from proberlib.trace.unwind import Place

# These only pass on a request for a resource. Their caller is the one that must give it back.
_GO_BETWEENS = re.compile(
    r"ngx_(c?alloc|memalign|p[nc]?alloc\w*|pmemalign|pfree|pool_cleanup_add|slab_c?alloc\w*|rbtree_insert"
    r"|event_add_timer|get_connection|create_pool)|(__)?open(at)?(64)?(_alias)?"
)
# The compiler's names for its variants of a function, which come and go between builds.
_VARIANT = re.compile(r"\.(isra|part|constprop|cold|lto_priv|llvm)\b.*")
_POOL_CODE_BYTES = 2048


def function_of(place: Place) -> str | None:
    if place.object.is_script:
        return None
    path = place.object.path
    name = symbols.function_at(path, place.offset) or symbols.function_at(debug_file(path), place.offset)
    return name and _VARIANT.sub("", name)


def _script_frame(place: Place) -> Frame:
    path, source = Path(place.object.path), None
    if path.is_absolute():
        source = str(path)
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return Frame("Lua", 0, None, str(path), place.offset, source, "script", lasting_name=place.lasting_name)


def _frames(place: Place) -> list[Frame]:
    holder = place.object
    if holder.is_script:
        return [_script_frame(place)]
    # The C library's lines help nobody, and its debug file takes long to unpack.
    lines = [] if holder.has_malloc else lines_at(holder.path, place.offset)
    *inlined, outer = lines or [Line(None, None, None, None)]
    if not (outer.function and outer.symbol):
        symbol = function_of(place)
        is_mangled = symbol is not None and symbol.startswith("_Z")
        outer = outer._replace(function=outer.function or symbol, symbol=symbol if is_mangled else None)
    return [_compiled_frame(place, line) for line in (*inlined, outer)]


def _compiled_frame(place: Place, line: Line) -> Frame:
    holder = place.object
    frame = Frame(
        holder.name, place.offset, line.function, line.file, line.line, line.source, holder.kind, line.line_in_function
    )
    if line.symbol and (name := readable(line.symbol)) != line.symbol:
        # An id must not depend on this machine's demangler.
        return frame._replace(function=name, lasting_name=line.function or "")
    return frame


def describe(places: Sequence[Place]) -> Stack:
    """Up to `main`, or to the function with which the thread began."""
    last = len(places)
    if last > 2 and places[-2].object.is_c_library:
        # The program's entry point, or the call that made the thread.
        last -= 1
        while last > 1 and places[last - 1].object.is_c_library:
            last -= 1
    return tuple(frame for place in places[:last] for frame in _frames(place))


@lru_cache(maxsize=4096)
def from_caller(places: tuple[Place, ...]) -> tuple[Place, ...]:
    """Without the innermost frames that are the C library's, or an allocator's."""
    called = None
    for index, place in enumerate(places):
        name = function_of(place) if place.object.is_executable else None
        grows_a_pool = name is None and called in ("ngx_alloc", "ngx_memalign") and _is_beside_palloc(place)
        if not (place.object.has_malloc or grows_a_pool or _GO_BETWEENS.fullmatch(name or "")):
            return places[index:]
        called = name
    return places


def _is_beside_palloc(place: Place) -> bool:
    """The functions that grow a pool are static, so in a stripped nginx they are known only by where they lie."""
    palloc = place.object.addresses("ngx_palloc").get("ngx_palloc", 0)
    return abs(place.object.start + place.offset - palloc) < _POOL_CODE_BYTES


def describe_caller(places: tuple[Place, ...]) -> Stack:
    """As `describe`, from the code that asked for a resource."""
    stack = describe(from_caller(places))
    return tuple(dropwhile(lambda frame: _GO_BETWEENS.fullmatch(frame.function or ""), stack)) or stack
