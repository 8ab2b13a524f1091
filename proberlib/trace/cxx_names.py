"""The name of a C++ function as its author would say it, such as `shop::Cart::add`."""

from __future__ import annotations

import ctypes
import re
from functools import lru_cache

_OPERATOR = re.compile(r"\boperator(\(\)|->\*?|[<>=]+| )")
# While brackets are removed, those that are part of an operator's name stand in as other characters.
_HIDDEN, _SHOWN = str.maketrans("<>() ", "\1\2\3\4\5"), str.maketrans("\1\2\3\4\5", "<>() ")
_BRACKETED = re.compile(r"\(anonymous namespace\)::|\[abi:\w+\]|<[^<>]*>|\([^()]*\)( const| volatile| &+)*")


@lru_cache(maxsize=4096)
def readable(symbol: str) -> str:
    """Without its return type and the arguments of itself and its templates. Any other symbol stays as it is."""
    name = _demangled(symbol) if symbol.startswith("_Z") else None
    if name is None:
        return symbol
    name = _OPERATOR.sub(lambda match: match[0].translate(_HIDDEN), name)
    while _BRACKETED.search(name):
        name = _BRACKETED.sub("", name)
    return name.split()[-1].translate(_SHOWN)


def _demangled(symbol: str) -> str | None:
    try:
        # A machine that runs a module in C++ has this library.
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    demangle = library["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    text = ctypes.c_void_p(demangle(symbol.encode(), None, None, None))
    if not text:
        return None
    name = ctypes.string_at(text).decode(errors="replace")
    library.free(text)
    return name
