"""Finds the paths in a real conf's directives and code, and points each at the file that is the conf's own."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

from proberlib.conf.layout import Layout
from proberlib.conf.paths import is_written
from proberlib.conf.tree import Conf, Directive

Lead = Callable[[Path, bool], Path]
"""Given an absolute path, and whether it is surely that of a file and no URI, the path to use instead."""

_WHY = "paths led to the conf's own files"
_NAMES_FILES = re.compile(
    r"root|alias|load_module|\w+_file|\w*ssl_(\w*certificate\w*|dhparam|crl|session_ticket_key)|lua_package_c?path"
    r"|js_(import|include|path|preload_object)|perl_(modules|require)|geoip(2|_\w+)|xslt_stylesheet|xml_entities"
)
_NAMES_NO_FILE = re.compile(
    r"include|location|server_name|return|rewrite|try_files|index|error_page|mirror|auth_request|log_format|echo\w*"
    r"|\w+_(pass|redirect|param|filter|index)|\w*(header|cookie)\w*"
)
_STARTS_AT_THE_CONF = re.compile(r"\w*ssl_\w+|auth_basic_user_file|js_\w+|geoip(2|_\w+)")
_RUNS_CODE = re.compile(r"\w+_by_lua\w*|js_(import|include)|perl\w*")
_START_OF_A_RELATIVE_PATH = re.compile(r"^(\./|\$prefix/?|\$\{prefix\}/?)")
# A path ends where a variable or Lua's wildcard takes part in a name.
_PATH = re.compile(r"/(?:[^$?;/]*(?:/|$))*")
_PATH_IN_CODE = re.compile(r"""(?<=["';])/(?:[\w.@+-]+(?:/|(?=["'])))+""")


def relocate(conf: Conf, layout: Layout) -> None:
    lead_paths(conf, lambda path, is_surely_a_file: layout.place_of(path, is_surely_a_file=is_surely_a_file))
    for directive in conf.walk():
        if directive.name in ("lua_package_path", "lua_package_cpath") and directive.arguments:
            directive.replace(_also_from_the_prefix(directive.first), *directive.arguments[1:], why=_WHY)
        elif _NAMES_FILES.fullmatch(directive.name):
            directive.replace(*(_anchored(word, directive, conf) for word in directive.arguments), why=_WHY)


def lead_paths(conf: Conf, lead: Lead) -> None:
    for directive in conf.walk():
        if is_written(directive) or _NAMES_NO_FILE.fullmatch(directive.name):
            continue
        is_sure = bool(_NAMES_FILES.fullmatch(directive.name))
        if directive.name.startswith("lua_package_"):
            words = [";".join(_led(one, lead, is_sure) for one in word.split(";")) for word in directive.arguments]
        elif directive.name.endswith("_by_lua"):
            words = [_led_in_code(word, lead) for word in directive.arguments]
        else:
            words = [_led(word, lead, is_sure) for word in directive.arguments]
        directive.replace(*words, why=_WHY)
        if directive.script:
            directive.replace_script(_led_in_code(directive.script, lead), why=_WHY)


def relative_names(conf: Conf) -> set[str]:
    """The first name of each word that may be a relative path."""
    return {path.partition("/")[0] for path in relative_paths(conf)}


def relative_paths(conf: Conf) -> set[str]:
    directives = [one for one in conf.walk() if one.name != "include" and not is_written(one)]
    words = {part for directive in directives for word in directive.arguments for part in word.split(";")}
    paths = {_START_OF_A_RELATIVE_PATH.sub("", word) for word in words}
    return {path for path in paths if path.partition("/")[0] not in ("", ".", "..")}


def runs_code(conf: Conf) -> bool:
    """Code can name any file, and the conf does not tell which."""
    return any(_RUNS_CODE.fullmatch(directive.name) for directive in conf.walk())


def _led(word: str, lead: Lead, is_surely_a_file: bool) -> str:
    fixed = _PATH.match(word)
    if not fixed:
        return word
    path = Path(fixed[0])
    there = lead(path, is_surely_a_file)
    if there == path:
        return word
    return f"{there}{word.removeprefix(fixed[0].rstrip('/'))}"


def _led_in_code(code: str, lead: Lead) -> str:
    return _PATH_IN_CODE.sub(lambda path: _led(path[0], lead, False), code)


def _also_from_the_prefix(patterns: str) -> str:
    """Lua starts a relative one at the working directory, which as a rule is the prefix."""
    found = []
    for pattern in patterns.split(";"):
        if pattern and not pattern.startswith(("/", "$")):
            found.append(f"$prefix/{pattern.removeprefix('./')}")
        found.append(pattern)
    return ";".join(found)


def _anchored(word: str, directive: Directive, conf: Conf) -> str:
    """No link in our prefix can stand for `.` or `..`."""
    if word.removeprefix("./").partition("/")[0] not in (".", "..") and word != "./":
        return word
    start = conf.folder
    if conf.prefix and not _STARTS_AT_THE_CONF.fullmatch(directive.name):
        start = conf.prefix
    return os.path.join(start, word)
