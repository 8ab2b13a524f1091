"""A rule file is bytes; names and messages are text."""

from __future__ import annotations

from proberlib.text import printable

_SHOWN_BYTES = 120


def as_text(data: bytes) -> str:
    """Bytes that are not UTF-8 come back unchanged when the text is written."""
    return data.decode(errors="surrogateescape")


def quoted(data: bytes) -> str:
    """For a message: short, and on one line."""
    shown = data[:_SHOWN_BYTES].decode(errors="backslashreplace")
    return f'"{printable(shown)}"' + ("..." if len(data) > _SHOWN_BYTES else "")
