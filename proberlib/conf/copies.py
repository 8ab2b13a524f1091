"""Writes an edited tree into a prefix. Every directive stays on its line, so nginx's messages can be traced back."""

from __future__ import annotations

import difflib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from proberlib.conf.lua_blocks import lua_blocks
from proberlib.conf.syntax import quote, write_text
from proberlib.conf.tree import Conf, Directive, File

CONF = "conf/nginx.conf"
_INCLUDED = "included"
_MARK = "# added by proberlib"

_Splice = tuple[int, int, str]


class Copies:
    """A conf as it stands in a prefix.

    An included file that needs no change is not copied, so that an edit to it shows after a reload. With `all_files`
    it is copied too, so that nginx never reads anything that we have not seen. With `pads_lua`, blocks of Lua that
    could be taken for one another get their padding: see `lua_blocks`.
    """

    def __init__(self, conf: Conf, prefix: Path, *, all_files: bool = False, pads_lua: bool = False) -> None:
        self.conf = conf
        self.prefix = prefix
        self._folder = (prefix / CONF).parent
        self._all_files = all_files
        self._written: dict[Path, tuple[File, str]] = {}
        self._places: dict[tuple[Path, str], Path] = {}
        self._numbers = count(1)
        padded = [block for block in lua_blocks(conf) if block.padding] if pads_lua else []
        self._padded = {(block.directive.file.path, block.directive.span): block for block in padded}
        for name, contents in conf.attached.items():
            (self._folder / name).unlink(missing_ok=True)
            (self._folder / name).write_bytes(contents)
            (self._folder / name).chmod(0o644)
        self._write(prefix / CONF, conf.file, _spliced(conf.file, self._splices(conf.file)))

    def of(self, file: File) -> list[Path]:
        """The paths at which nginx reads that file."""
        return [path for path, (written, _) in self._written.items() if written.path == file.path]

    def explain(self, message: str) -> str:
        """A message of nginx, with the user's files and lines in place of our copies'."""
        for path, (file, text) in self._written.items():
            # A driver may have rewritten the copy since.
            if str(path) in message and _holds(path, text):
                message = _renamed(message, path, file)
        for include in self.conf.everything():
            if include.name == "include" and not include.included:
                looked_for = self.conf.file.path.parent / include.first
                message = message.replace(f'"{self._folder / include.first}"', f'"{looked_for}"')
        for link in filter(Path.is_symlink, self.prefix.glob("*")):
            ours = rf"{re.escape(str(self.prefix))}/+{re.escape(link.name)}(?![\w.-])"
            message = re.sub(ours, str(link.readlink()).replace("\\", r"\\"), message)
        return message

    def _splices(self, file: File) -> Iterator[_Splice]:
        rewritten = set()
        for include in _own_directives(file.directives):
            if include.name == "include" and include.span and (paths := self._redirect(include)) is not None:
                start, _, end = include.span
                rewritten.add(start)
                yield _over(file, start, end + 1, " ".join(f"include {quote(path)};" for path in paths))
        if self._padded:
            for directive in _own_directives(file.directives):
                # Where the words are written anew, the padding has no place among them.
                is_rewritten = directive.why and directive.script is None
                if (block := self._padded.get((file.path, directive.span))) and not is_rewritten:
                    yield block.offset, block.offset, block.padding
        for start, end, text in _edits(file):
            if start == end or start not in rewritten:
                yield start, end, text

    def _redirect(self, include: Directive) -> Sequence[Path] | None:
        """The paths to include instead, or None if nginx will find the right files by itself."""
        # nginx saves a large table of ranges in binary form, beside the file that it came from.
        must_copy = self._all_files or (include.parent is not None and bool(include.parent.children("ranges")))
        paths = [self._place(file, must_copy) for file in include.included]
        if not paths:
            # From the copy's folder, the pattern might find files that we have not seen.
            if self._all_files and glob.has_magic(include.first):
                return []
            return None
        if paths != [file.path for file in include.included]:
            return paths
        if all(path.match(str(Path(glob.escape(str(self._folder)), include.first))) for path in paths):
            return None
        beside = self.conf.file.path.absolute().parent / include.first
        if all(path.match(str(beside)) for path in paths):
            return [beside]
        return paths

    def _place(self, file: File, must_copy: bool) -> Path:
        text = _spliced(file, self._splices(file))
        if (file.path, text) not in self._places:
            in_prefix = file.path.resolve().is_relative_to(self.prefix.resolve())
            # To nginx, a path with one of *?[ in it is a pattern.
            usable = not (must_copy or glob.has_magic(str(file.path)) or file.path in self._written)
            stays = usable and (_holds(file.path, text) or (in_prefix and not file.user_lines))
            path = file.path if stays else self._new_path(file)
            self._places[file.path, text] = path
            self._write(path, file, text)
        return self._places[file.path, text]

    def _new_path(self, file: File) -> Path:
        name = re.sub(r"[*?[]", "_", file.path.name[-50:])
        (self._folder / _INCLUDED).mkdir(exist_ok=True)
        paths = (self._folder / _INCLUDED / f"{number}-{name}" for number in self._numbers)
        return next(path for path in paths if not path.exists())

    def _write(self, path: Path, file: File, text: str) -> None:
        self._written[path] = file, text
        if not _holds(path, text):
            # A conf can hold secrets, and the prefix is open to workers that run as another user.
            path.touch(0o600)
            write_text(path, text)


def diff(conf: Conf) -> str:
    """What we changed in each file, placeholders aside."""
    texts = dict.fromkeys((file.path, file.text, edited_text(file)) for file in conf.files())
    return "".join(
        f"{line}\n"
        for path, before, after in texts
        for line in difflib.unified_diff(
            before.splitlines(), after.splitlines(), str(path), f"{path} (as booted)", n=1, lineterm=""
        )
    )


def edited_text(file: File) -> str:
    return _spliced(file, _edits(file))


def _holds(path: Path, text: str) -> bool:
    with suppress(OSError):
        return path.read_bytes() == os.fsencode(text)
    return False


def _renamed(message: str, copy: Path, file: File) -> str:
    def original(match: re.Match[str]) -> str:
        if match[1]:
            return f"{file.path}:{file.user_line(int(match[1]))}"
        return str(file.path)

    return re.sub(rf"{re.escape(str(copy))}(?::(\d+))?", original, message)


def _spliced(file: File, splices: Iterable[_Splice]) -> str:
    parts, position = [], 0
    for start, end, text in sorted(splices, key=lambda splice: splice[:2]):
        parts += [file.text[position:start], text]
        position = end
    return "".join([*parts, file.text[position:]])


def _own_directives(directives: Iterable[Directive]) -> Iterator[Directive]:
    """Those of one file, at any depth, that are still there."""
    for directive in directives:
        if not directive.removed:
            yield directive
            yield from _own_directives(directive.body or ())


def _edits(file: File) -> Iterator[_Splice]:
    yield from _edits_within(file, file.directives, 0, None)


def _edits_within(file: File, body: Sequence[Directive], opening: int, closing: int | None) -> Iterator[_Splice]:
    added: list[str] = []
    for directive in body:
        if directive.span is None:
            if not directive.removed:
                added.append(_text_of(directive))
            continue
        if added:
            yield opening, opening, f"{' '.join(added)} "
            added = []
        start, mark, end = directive.span
        if directive.removed:
            yield _over(file, start, end + 1, "")
            continue
        if directive.why:
            words = str(directive)
            if file.text[mark] != ";":
                words += " "
            yield _over(file, start, mark, words)
            if directive.script is not None:
                yield mark + 1, end, directive.script
        if directive.body is not None:
            yield from _edits_within(file, directive.body, mark + 1, end)
    # In a malformed file, an addition would hide nginx's message or replace it with a wrong one.
    if added and not file.fault:
        yield _at_end(file.text, closing, " ".join(added))


def _over(file: File, start: int, end: int, text: str) -> _Splice:
    return start, end, text + "\n" * file.text.count("\n", start, end)


def _at_end(text: str, closing: int | None, added: str) -> _Splice:
    """Drivers edit the conf line by line, so an addition gets a line of its own where that moves nothing."""
    if closing is None:
        line = f"{added} {_MARK}\n"
        if not text.endswith("\n"):
            line = f"\n{line}"
        return len(text), len(text), line
    line_start = text.rfind("\n", 0, closing) + 1
    if len(text) - line_start < 200 and text[line_start:].strip() == "}":
        return line_start, line_start, f"    {added} {_MARK}\n"
    return closing, closing, f" {added} "


def _text_of(added: Directive) -> str:
    if added.body is None:
        return f"{added};"
    return f"{added} {{ {' '.join(map(_text_of, added.body))} }}"
