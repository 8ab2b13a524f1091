"""The directives that a module defines, read from the tables in its file. nginx need not run for this."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from proberlib.probe.image import Image, image_of

# In an ngx_module_t, `commands` follows seven counters and pointers, and the context.
_COMMANDS_OFFSET = 64
# An ngx_command_t: the length and the address of its name, its type, the function that sets it, and three more words.
_COMMAND = struct.Struct("QQQ32x")
_SETTER_OFFSET = 24
_IS_BLOCK, _IS_FLAG = 0x100, 0x200
_IN_MAIN = 0x01000000
# What the other bits of a type mean depends on the kind of module, which nginx spells in four letters.
_CONTEXTS = {
    b"HTTP": {"http": 0x02000000, "server": 0x04000000, "location": 0x08000000, "upstream": 0x10000000},
    b"STRM": {"stream": 0x02000000, "stream server": 0x04000000, "stream upstream": 0x08000000},
    b"MAIL": {"mail": 0x02000000, "mail server": 0x04000000},
}


class ModuleDirective(NamedTuple):
    name: str
    contexts: tuple[str, ...]
    """Such as "http" and "location". Empty for one that belongs in a block of the module's own."""
    is_flag: bool
    """It takes `on` or `off`."""
    is_block: bool
    takes_no_arguments: bool


def directives_of(path: Path | str, modules: Collection[str] | None = None) -> list[ModuleDirective]:
    """`modules` names the `ngx_module_t` variables to read, as a static build needs. By default all are read.

    Empty for a file that is no module.
    """
    try:
        image = image_of(str(path))
        if modules is None:
            starts = list(_pointers(image, image.address_of("ngx_modules")))
        else:
            starts = [image.address_of(name) for name in modules]
        return [directive for start in starts if start for directive in _commands(image, start)]
    except (OSError, struct.error):
        return []


def _pointers(image: Image, address: int) -> Iterator[int]:
    while address and (pointer := image.word(address)):
        yield pointer
        address += 8


def _commands(image: Image, module: int) -> Iterator[ModuleDirective]:
    address = image.word(module + _COMMANDS_OFFSET)
    contexts = {"main": _IN_MAIN, **_CONTEXTS.get(image.read(module + _COMMANDS_OFFSET + 8, 4), {})}
    while address:
        length, name, bits = _COMMAND.unpack(image.read(address, _COMMAND.size))
        if not length:
            return
        yield ModuleDirective(
            image.read(name, length).decode(errors="replace"),
            tuple(context for context, bit in contexts.items() if bits & bit),
            is_flag=bool(bits & _IS_FLAG) or image.imports.get(address + _SETTER_OFFSET) == "ngx_conf_set_flag_slot",
            is_block=bool(bits & _IS_BLOCK),
            takes_no_arguments=bool(bits & 1),
        )
        address += _COMMAND.size
