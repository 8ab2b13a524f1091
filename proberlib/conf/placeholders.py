"""Fills the placeholders of a conf template, in each of its files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from proberlib.conf.reader import read_conf, within
from proberlib.conf.syntax import quote, tokens
from proberlib.conf.tree import Conf, Directive, File
from proberlib.errors import UsageError

LOAD = "@LOAD@"
PORT = "@PORT@"
BACKEND_PORT = "@BACKEND_PORT@"
LOCATION = "@PROBER_LOCATION@"
HTTP = "@PROBER_HTTP@"
_DEFAULT_LOCATION = r'return 200 "ok\n";'


@dataclass(frozen=True)
class Placeholders:
    port: int
    objs: Path
    load: str = ""
    """`load_module` directives. See `load_directives`."""
    probe: str = ""
    probe_zone: str = ""
    backend_port: str = ""
    location: str = ""
    http: str = ""


def load_directives(modules: Sequence[Path]) -> str:
    return " ".join(f"load_module {quote(module)};" for module in modules)


def placeholders_in(template: Path) -> set[str]:
    """Those outside comments, in the file and in the files that it includes."""
    filler = Filler(Placeholders(0, Path()), Path(os.devnull))
    beside = within(template.absolute().parent)

    def readable(pattern: str) -> list[Path]:
        """In a copied tree, a link may lead to a file of the original that is not here."""
        return [path for path in beside(pattern) if os.access(path, os.R_OK)]

    read_conf(template, fill=filler, find=readable)
    return filler.met


def uses_of_backend_port(conf: Conf) -> list[Directive]:
    """That placeholder is still in the conf once it is parsed."""
    present = [directive for directive in conf.everything() if not directive.removed]
    return [use for use in present if BACKEND_PORT in " ".join([use.name, *use.arguments, use.script or ""])]


def preview(template: Path, location: str, http: str) -> Conf:
    """Its servers and locations, before there is a port or a prefix."""
    return read_conf(template, fill=Filler(Placeholders(0, Path(), location=location, http=http), Path(os.devnull)))


class Filler:
    """Fills one file at each call, and remembers which placeholders it met outside comments."""

    def __init__(self, given: Placeholders, prefix: Path) -> None:
        self.met: set[str] = set()
        self._given = given
        paths = {"@BUILD_OBJS@": str(given.objs), "@PREFIX@": str(prefix)}
        # A TMPDIR with a blank in it would split the word that the path stands in.
        self._need_quotes = [name for name, path in paths.items() if set(path) & set(" \t;{")]
        # Each value is searched for the placeholders that come after it.
        self._values = {
            LOAD: given.load,
            "@BUILD_OBJS@": paths["@BUILD_OBJS@"],
            PORT: str(given.port),
            "@PREFIX@": paths["@PREFIX@"],
            "@PROBE@": given.probe,
            "@PROBE_ZONE@": given.probe_zone,
            BACKEND_PORT: given.backend_port,
        }
        self._values |= {LOCATION: self._snippet(given.location or _DEFAULT_LOCATION), HTTP: self._snippet(given.http)}

    def __call__(self, path: Path, text: str) -> File:
        if not any(name in text for name in self._values):
            return File(path, text)
        parts, user_lines, line = [], [1], 1
        for piece, filled in self._pieces(text):
            parts.append(filled)
            own = piece.count("\n")
            user_lines += [line] * (filled.count("\n") - own) + [*range(line + 1, line + own + 1)]
            line += own
        return File(path, "".join(parts), user_lines)

    def _snippet(self, directives: str) -> str:
        met = set(self.met)
        filled = "".join(filled for _, filled in self._pieces(directives))
        self.met = met
        # A trailing comment must not swallow the brace that follows the placeholder.
        if "#" in filled:
            return f"{filled}\n"
        return filled

    def _pieces(self, text: str) -> Iterator[tuple[str, str]]:
        """All of the text, each piece with what it becomes."""
        position = 0
        for token in tokens(text):
            if names := [name for name in self._values if name in token.text]:
                piece, values = token.text, self._values
                if token.kind == "comment":
                    # Several lines would break out of the comment.
                    values = {name: value for name, value in values.items() if "\n" not in value}
                else:
                    self.met.update(names)
                if token.kind == "bare" and set(names) & set(self._need_quotes) and '"' not in piece:
                    piece = f'"{piece}"'
                yield (gap := text[position : token.start]), gap
                yield token.text, _replaced(piece, values)
                position = token.end
        yield text[position:], text[position:]

    def finish(self, conf: Conf) -> None:
        """What can be settled only once every file is read."""
        for placeholder, flag, value in (
            (LOCATION, "--location", self._given.location),
            (HTTP, "--http", self._given.http),
        ):
            if value and placeholder not in self.met:
                raise UsageError(f"{flag} would go untested: the conf has no {placeholder} to put it in")
        if "@PROBE@" not in self.met:
            return
        # The stub for the probe sets a default_type, and nginx refuses a second one in the same block.
        for location in conf.walk("location"):
            types = location.children("default_type")
            ours = [directive for directive in types if f"{directive};" in self._given.probe]
            if ours and len(types) > 1:
                ours[0].remove(why="the probe location sets its own type")


def _replaced(text: str, values: Mapping[str, str]) -> str:
    for name, value in values.items():
        text = text.replace(name, value)
    return text
