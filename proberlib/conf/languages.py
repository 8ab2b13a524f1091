"""Tells which template language a file that nginx cannot load is written in."""

from __future__ import annotations

import re

from proberlib.conf.syntax import tokens
from proberlib.conf.tree import Conf, File

# The first that matches anywhere counts, since several share the braces.
_MARKS = {
    "a template of Kong's kind": r"\$\{\{.*?\}\}",
    "a Go template": r"\{\{-?\s*(?:\.[A-Za-z]|\$\w|/\*|(?:if|range|with|define|template|include)\s|end\s*-?\}\}).*",
    "a Jinja template": r"\{%.*?%\}",
    "a Lua template": r"\{\*.*?\*\}",
    "a Jinja or Mustache template": r"\{\{.*?\}\}",
    "an ERB or EJS template": r"<%.*?%>",
    "a template that a script fills in": r"(?<![$\\])\{[A-Z][A-Z_]{2,}\}|%%[A-Z_]+%%|\b__[A-Z][A-Z_]+__\b",
}
_LONGEST_SHOWN = 60


def description(conf: Conf) -> str | None:
    """Such as "nginx.conf.j2 is a Jinja template: line 3 has {% if ssl %}"."""
    for file in conf.files():
        if file.path.suffix == ".m4":
            return f"{file.path} is an m4 template"
        text = _plain_part(file)
        for language, pattern in _MARKS.items():
            if mark := re.search(pattern, text):
                line = text.count("\n", 0, mark.start()) + 1
                return f"{file.path} is {language}: line {line} has {mark[0][:_LONGEST_SHOWN]}"
    return None


def _plain_part(file: File) -> str:
    """Comments, scripts and the strings of a sound file may hold such marks in their own right. Lines are kept."""
    kinds = {"comment", "script"} if file.fault else {"comment", "script", "quoted"}
    parts, position = [], 0
    for token in tokens(file.text):
        if token.kind in kinds:
            parts += [file.text[position : token.start], "\n" * token.text.count("\n")]
            position = token.end
    return "".join([*parts, file.text[position:]])
