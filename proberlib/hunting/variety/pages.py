"""What a shape's reply holds. The fake upstream sends it or, under --location, it is a file."""

from __future__ import annotations

import base64
import gzip
import json
import os
import random
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from proberlib.conf.page import HTML_PAGE
from proberlib.upstream.script import Fault, Script

_TYPES = {
    "html": "text/html; charset=utf-8",
    "json": "application/json",
    "xml": "text/xml",
    "css": "text/css",
    "txt": "text/plain",
    "png": "image/png",
    "bin": "application/octet-stream",
}
_IMAGE_SIDE = 64
_ODD_NAMES = ("n" * 250, "a b&<c>\"'%?#.txt", "caf\u00e9" * 20, ".hidden", "no-extension")
_FILES_IN_FOLDER = 24
# Steps of this length come to every day of the week and every month.
_SECONDS_BETWEEN_FILES = 30 * 24 * 3600 + 600


@dataclass(frozen=True)
class ServedPage:
    extension: str
    make: Callable[[int], bytes]
    size: int = 0
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()
    chunk_bytes: int = 0
    """If set, the upstream sends it with no length, in chunks of this size."""
    interim: tuple[int, ...] = ()
    fault: Fault | None = None

    @property
    def content(self) -> bytes:
        return _made(self.make, self.size)

    @property
    def can_be_a_file(self) -> bool:
        return self.status == 200 and not (self.headers or self.interim or self.fault)

    @property
    def is_precompressed(self) -> bool:
        return "Content-Encoding" in dict(self.headers)

    @property
    def is_proper(self) -> bool:
        """Whether an upstream that sends it behaves. Its 206 may not be the range that was asked for."""
        return self.status != 206 and (self.fault is None or self.fault.action == "drip")

    def played_on(self, script: Script) -> Script:
        headers = {"Content-Type": _TYPES[self.extension]} | dict(self.headers[:1])
        fields = [(name.encode(), value.encode()) for name, value in (*headers.items(), *self.headers[1:])]
        return replace(
            script,
            default=self.content,
            status=self.status,
            headers=fields,
            chunked=bool(self.chunk_bytes),
            chunk_bytes=self.chunk_bytes,
            interim=list(self.interim),
            faults=[self.fault] if self.fault else [],
        )


@cache
def _made(make: Callable[[int], bytes], size: int) -> bytes:
    return make(size)


def html(size: int) -> bytes:
    """Exactly that long, and easy to compress. It is cut wherever the size falls, as within a tag."""
    return (HTML_PAGE * (size // len(HTML_PAGE) + 1))[:size]


def whole_html(_: int) -> bytes:
    return HTML_PAGE


def compressed_html(size: int) -> bytes:
    return gzip.compress(html(size), mtime=0)


def one_line(size: int) -> bytes:
    return html(size).replace(b"\n", b" ")


def noise(size: int) -> bytes:
    """Nothing can compress it."""
    return random.Random(size).randbytes(size)


def prose(size: int) -> bytes:
    """Lines of text that never repeat, so that a compressed reply is nearly as long."""
    return base64.encodebytes(noise(size))[:size]


def in_json(count: int) -> bytes:
    items = [{"id": number, "name": f"caf\u00e9 {number}", "tags": ["a", None, 1.5]} for number in range(count)]
    return json.dumps({"items": items}, ensure_ascii=False).encode()


def in_xml(count: int) -> bytes:
    items = "".join(f'<item id="{number}">a &amp; b</item>\n' for number in range(count))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<items>\n{items}</items>\n'.encode()


def half_of_xml(count: int) -> bytes:
    return in_xml(count)[: len(in_xml(count)) // 2]


def style(count: int) -> bytes:
    return b"/* A rule. */\na:hover { color: #123; background: url('/a.png') }\n" * count


def image(_: int) -> bytes:
    """A grey PNG."""

    def part(name: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    head = struct.pack(">IIBBBBB", _IMAGE_SIDE, _IMAGE_SIDE, 8, 0, 0, 0, 0)
    rows = (b"\0" + bytes(range(_IMAGE_SIDE))) * _IMAGE_SIDE
    return b"\x89PNG\r\n\x1a\n" + part(b"IHDR", head) + part(b"IDAT", zlib.compress(rows)) + part(b"IEND", b"")


def half_of_image(size: int) -> bytes:
    return image(size)[: len(image(size)) // 2]


def fill_folder(folder: Path) -> None:
    """With entries of unlike names, sizes and dates, for a module that lists them."""
    (folder / "inner").mkdir(parents=True, exist_ok=True)
    names = [*_ODD_NAMES, *(f"file-{number}.txt" for number in range(_FILES_IN_FOLDER))]
    for number, name in enumerate(names):
        file = folder / os.fsdecode(name.encode())
        file.write_bytes(b"x" * number**2)
        os.utime(file, (0, number * _SECONDS_BETWEEN_FILES))
