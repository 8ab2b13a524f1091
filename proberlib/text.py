"""Users' text on its way in and out."""

from __future__ import annotations

import codecs

from proberlib.errors import UsageError

# The supervisor uses this file, and starts faster without the typing module.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path

_PIECE_BYTES = 1 << 16


def read_up_to(path: Path, most_bytes: int) -> bytes:
    """The file without its BOM. One that is too large, or endless, is refused without being read whole."""
    data = bytearray()
    try:
        with path.open("rb") as file:
            # One `read` of `most_bytes` would take that much memory, however small the file is.
            while len(data) <= most_bytes and (piece := file.read(_PIECE_BYTES)):
                data += piece
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > most_bytes:
        raise UsageError(f"{path} is larger than {most_bytes >> 20} MiB")
    return bytes(data).removeprefix(codecs.BOM_UTF8)


def printable(text: str) -> str:
    """Text that can neither start a new line nor drive a terminal, as a file name or a command line could."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """As `printable`, but for prose: line ends and tabs become blanks."""
    if text.isprintable():
        return text
    return printable("".join(" " if c.isspace() else c for c in text))


def format_size(size: int) -> str:
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.1f}".removesuffix(".0") + f" {unit}"
    return f"{size} bytes"


def format_duration(seconds: float) -> str:
    for length, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
