"""The hosts that may lead to a server, and the paths that may lead to a location."""

from __future__ import annotations

import os
import socket
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from urllib.parse import quote

from proberlib.conf.examples import examples
from proberlib.conf.pcre import in_python
from proberlib.conf.tree import Directive

_MODIFIERS = ("=", "^~", "~*", "~")
MADE_UP = "proberlib"
_MISSING = "proberlib-missing"
_MOST_HOSTS = 8
_MOST_FILES = 3
_MOST_LISTED = 2000
# A hunt asks for it thousands of times.
_LARGEST_FILE = 256 << 10


def names_of(server: Directive) -> list[str]:
    """In lower case."""
    return [name.lower() for directive in server.children("server_name") for name in directive.arguments]


def hosts_for(server: Directive) -> list[str | None]:
    """None stands for any other name, which leads to a listener's default server."""
    names = [name for directive in server.children("server_name") for name in directive.arguments]
    hosts = [host for name in names if name not in ("", "_") for host in _hosts_like(name)]
    usable = [host for host in dict.fromkeys(hosts) if host.isascii() and host.isprintable() and not {*host} & {*"/ "}]
    chosen = [*filter(None, usable[:_MOST_HOSTS]), None]
    if "_" in names:
        chosen.append("_")
    return chosen


def _hosts_like(name: str) -> list[str]:
    if name.startswith("~"):
        return [host.lower() for host in examples(name[1:])]
    if name.lower() == "$hostname":
        return [socket.gethostname()]
    return [name.replace("*", MADE_UP).lstrip(".")]


def pattern_of(location: Directive) -> tuple[str, str]:
    """Its modifier, which may be empty, and the rest. nginx lets the two be written as one word."""
    if len(location.arguments) > 1:
        return location.first, location.arguments[1]
    modifier = next((modifier for modifier in _MODIFIERS if location.first.startswith(modifier)), "")
    return modifier, location.first.removeprefix(modifier)


def is_regex(location: Directive) -> bool:
    return pattern_of(location)[0].startswith("~")


def source_of_files(block: Directive) -> Directive | None:
    """The `root` or `alias` that holds in it."""
    return next((found[-1] for outer in block.outwards() if (found := outer.children("root", "alias"))), None)


class Paths:
    """Prefers the names of files that exist, since a made-up name would often get only a 404."""

    def __init__(self, prefix: Path, real_roots: Mapping[Directive, str]) -> None:
        """`real_roots` has what a `root` or `alias` said before it was pointed at a view."""
        self._prefix = prefix
        self._real_roots = real_roots
        self._listed: dict[Path, list[str]] = {}

    def to(self, block: Directive) -> list[str]:
        """For a location, or for a server that has none. They are percent-encoded, best guess first."""
        modifier, pattern = pattern_of(block) if block.name == "location" else ("", "/")
        if modifier == "=":
            paths = [pattern]
        elif modifier.startswith("~"):
            paths = [*islice(self._matching_files(block), _MOST_FILES), *self._made_up(block)]
        else:
            pattern = pattern or "/"
            beneath = [f"{pattern}{MADE_UP}", *(f"{pattern.rstrip('/')}/{MADE_UP}.{end}" for end in ("html", "txt"))]
            paths = [pattern, *islice(self._files_under(block, pattern), _MOST_FILES), *beneath]
        return _encoded(paths)

    def to_missing_files(self, location: Directive) -> list[str]:
        """Like the made-up ones of `to`, but with names that are never supplied."""
        return [path.replace(MADE_UP, _MISSING) for path in self.to(location) if MADE_UP in path]

    def written(self, source: Directive) -> str:
        return self._real_roots.get(source, source.first)

    def can_read(self, source: Directive) -> bool:
        return os.access(self._prefix / self.written(source), os.R_OK)

    def _made_up(self, location: Directive) -> Iterator[str]:
        outer, nested_in = _outer_prefix(location).rstrip("/"), location.parent
        for example in examples(pattern_of(location)[1]):
            if example.startswith("/"):
                if example.startswith(outer):
                    yield example
                yield from (f"{outer}{example}", f"{outer}/{MADE_UP}{example}", f"{outer}{example}{MADE_UP}")
            else:
                yield from (f"{outer}/{MADE_UP}{example}", f"{outer}/{example}")
            if nested_in and nested_in.name == "location" and is_regex(nested_in):
                for around in islice(self._made_up(nested_in), 2):
                    yield from (f"{around}{example}", f"/{example.strip('/')}{around}")

    def _matching_files(self, location: Directive) -> Iterator[str]:
        import regex

        modifier, pattern = pattern_of(location)
        with suppress(regex.error, TimeoutError):
            expression = regex.compile(in_python(pattern), regex.IGNORECASE if modifier == "~*" else 0)
            files = self._files_under(location, _outer_prefix(location))
            yield from (path for path in files if expression.search(path, timeout=0.1))

    def _files_under(self, block: Directive, start: str) -> Iterator[str]:
        source = source_of_files(block)
        if source and source.name == "alias" and source.parent:
            base = pattern_of(source.parent)[1].rstrip("/")
            folder = self._prefix / self.written(source)
        else:
            base = start.rpartition("/")[0]
            folder = self._prefix / (self.written(source) if source else "html") / base.lstrip("/")
        if folder not in self._listed:
            self._listed[folder] = list(_small_files(folder))
        return (path for name in self._listed[folder] if (path := f"{base}/{name}").startswith(start))


def paths_rewritten_in(server: Directive) -> list[str]:
    """Those that its `rewrite` directives may match."""
    found = [example for rewrite in server.walk("rewrite") for example in examples(rewrite.first)]
    return _encoded(f"/{example.removeprefix('/')}" for example in found)


def _encoded(paths: Iterable[str]) -> list[str]:
    return [quote(os.fsencode(path), safe="/:,=+!$&'()*;") for path in dict.fromkeys(paths) if path.startswith("/")]


def _outer_prefix(location: Directive) -> str:
    outer = (block for block in location.outwards() if block.name == "location" and not is_regex(block))
    return next((pattern_of(block)[1] for block in outer), "/")


def _small_files(top: Path) -> Iterator[str]:
    """Those nearest the top come first."""
    pending, room = deque([""]), _MOST_LISTED
    while pending and room > 0:
        folder = pending.popleft()
        with suppress(OSError), os.scandir(top / folder) as listing:
            for entry in sorted(islice(listing, room), key=lambda entry: entry.name):
                room -= 1
                if entry.is_dir():
                    pending.append(f"{folder}{entry.name}/")
                elif entry.is_file() and entry.stat().st_size <= _LARGEST_FILE:
                    yield f"{folder}{entry.name}"
