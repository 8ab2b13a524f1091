"""Fills a template's ${VARIABLES} from the environment, as envsubst would, and gives each unset one a stand-in.

nginx writes its own variables in the same way, and envsubst is told which are which. We go by custom: a template's are
in capitals, and are not defined by the conf.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from proberlib.conf.syntax import Token, tokens

_TEMPLATE_NAME = re.compile(r"(^|[._-])(template|tmpl|tpl|envsubst)($|[._-])|\.in$")
_VARIABLE = re.compile(r"\$\{(?P<braced>[A-Za-z_]\w*)(?::?[-=](?P<default>[^}]*))?\}|\$(?P<bare>[A-Z][A-Z0-9_]*)\b")
_DEFINITION = re.compile(
    r"\b(?:set|set_\w+|\w+_set|js_var)\s+\$(\w+)|\$(\w+)\s+\{|\(\?P?[<'](\w+)|^\s*\$(\w+)[ \t]+\w", re.MULTILINE
)
_OF_NGINX = re.compile(
    r"host(name)?|uri|args|is_args|query_string|scheme|https|status|pid|msec|pipe|(arg|http|cookie|sent|upstream|request"
    r"|remote|server|proxy|ssl|document|time|connections?|content|body|bytes|binary|fastcgi|realip|realpath|geoip)(_\w+)?"
)
_TAKES_NO_VARIABLES = ("listen", "server", "server_name", "include")
_ENDS_THE_LINE = re.compile(r"[ \t]*(\n|#|\}|$)")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|_PWD|KEY|AUTH|CREDENTIAL|SALT|COOKIE|SIGNATURE", re.IGNORECASE)
_WITH_A_PASSWORD = re.compile(r"://[^/@\s]+@")
_SHORTEST_SECRET = 6
_FIRST_PORT = 8080
# An address that is reserved for examples.
_ADDRESS = "192.0.2.1"
_OTHER_GUESSES = ("on", "1024", "1m", "")


@dataclass
class StandIn:
    guesses: list[str]
    """The first is in use. The others are for when nginx refuses it."""
    places: set[tuple[Path, int]] = field(default_factory=set)
    is_for_directives: bool = False
    """It stands on a line of its own, where whole directives were meant to go."""


class Substitution:
    """What it learns from one file bears on the others, so a conf is read again until `knowledge` stays the same."""

    def __init__(self, variables: Mapping[str, str], refusals: Mapping[str, int]) -> None:
        self._variables = variables
        self._refusals = refusals
        self._defined: set[str] = set()
        self._is_template = False
        self.taken: dict[str, None] = {}
        """The variables that the environment gave."""
        self.stand_ins: dict[str, StandIn] = {}

    @property
    def knowledge(self) -> tuple[bool, int]:
        return self._is_template, len(self._defined) if self._is_template else 0

    def start_again(self) -> None:
        self.taken, self.stand_ins = {}, {}

    def fill(self, path: Path, text: str) -> str:
        """Every line keeps its number."""
        if _TEMPLATE_NAME.search(path.name):
            self._is_template = True
        self._defined.update("".join(groups) for groups in _DEFINITION.findall(text))
        if not _VARIABLE.search(text):
            return text
        parts, position, directive = [], 0, ""
        for token in tokens(text):
            if token.kind == "comment":
                continue
            filled = token.text
            if "$" in filled:
                filled = self._fill_token(token, directive, path, text)
                parts += [text[position : token.start], filled]
                position = token.end
            if token.kind in ("mark", "script") or filled.rstrip().endswith(";"):
                directive = ""
            elif not (directive or _is_alone(token, text)):
                directive = filled
        return "".join([*parts, text[position:]])

    def _fill_token(self, token: Token, directive: str, path: Path, text: str) -> str:
        def value_of(variable: re.Match[str]) -> str:
            name = variable["braced"] or variable["bare"]
            is_in_code = token.kind == "script" or directive.startswith("perl")
            if not self._is_the_templates(variable, directive, is_in_code=is_in_code):
                return variable[0]
            if name in self._variables and (self._variables[name] or variable["default"] is None):
                self.taken[name] = None
                return _on_one_line(self._variables[name])
            if variable["default"] is not None:
                return variable["default"]
            if name not in self.stand_ins:
                self.stand_ins[name] = self._stand_in(variable, directive, not directive and _is_alone(token, text))
            self.stand_ins[name].places.add((path, text.count("\n", 0, token.start) + 1))
            return self.stand_ins[name].guesses[0]

        return _VARIABLE.sub(value_of, token.text)

    def _is_the_templates(self, variable: re.Match[str], directive: str, *, is_in_code: bool) -> bool:
        name = variable["braced"] or variable["bare"]
        # nginx pays no heed to the case of a variable's name.
        could_be_of_nginx = bool(_OF_NGINX.fullmatch(name.lower())) or name.lower() in map(str.lower, self._defined)
        if name in self._defined:
            return False
        if not name.isupper():
            is_given = name in self._variables or variable["default"] is not None
            return self._is_template and is_given and not could_be_of_nginx
        if is_in_code:
            return self._is_template and (bool(variable["braced"]) or name in self._variables)
        is_out_of_place = directive in _TAKES_NO_VARIABLES and name != "HOSTNAME"
        is_unknown_to_nginx = not could_be_of_nginx and (bool(variable["braced"]) or name in self._variables)
        if is_out_of_place or is_unknown_to_nginx:
            self._is_template = True
        if could_be_of_nginx and variable["bare"] and not is_out_of_place:
            return self._is_template and name in self._variables
        return self._is_template

    def _stand_in(self, variable: re.Match[str], directive: str, is_for_directives: bool) -> StandIn:
        if is_for_directives:
            return StandIn([""], is_for_directives=True)
        name = variable["braced"] or variable["bare"]
        guess = _guess(name, directive, variable, port=_FIRST_PORT + len(self.stand_ins))
        guesses = list(dict.fromkeys([guess, *_OTHER_GUESSES]))
        return StandIn(guesses[self._refusals.get(name, 0) :])


def may_be_secret(name: str, value: str) -> bool:
    """A very short value cannot be told from other text."""
    return len(value) >= _SHORTEST_SECRET and bool(_SECRET_NAME.search(name) or _WITH_A_PASSWORD.search(value))


def _is_alone(token: Token, text: str) -> bool:
    return bool(_VARIABLE.fullmatch(token.text) and _ENDS_THE_LINE.match(text, token.end))


def _on_one_line(value: str) -> str:
    if "\n" not in value:
        return value
    return " ".join(token.text.replace("\n", " ") for token in tokens(value) if token.kind != "comment")


def _guess(name: str, directive: str, variable: re.Match[str], port: int) -> str:
    """What is likely to fit, by its name and by where it is first used."""
    before = variable.string[: variable.start()].lstrip("\"'")
    after = variable.string[variable.end() :].rstrip("\"'")
    words = name.split("_")
    if name == "DOLLAR":
        return "$"
    if "PORT" in words or (before.endswith(":") and not after.startswith("/")) or (directive == "listen" and not after):
        return str(port)
    if after.startswith("://"):
        return "http"
    if directive == "proxy_pass" and not before:
        return f"http://{_ADDRESS}"
    if directive in ("listen", "allow", "resolver"):
        return "127.0.0.1"
    if directive in ("server", "deny", "set_real_ip_from") or (directive.endswith("_pass") and "/" not in before[8:]):
        return _ADDRESS
    if not before and re.fullmatch(r"root|alias|include|location|\w+_(path|file|log|certificate|key)", directive):
        return f"/{name.lower()}"
    if re.fullmatch(r"[kmgshd]|ms|r/[sm]", after, re.IGNORECASE) or directive.endswith("_timeout"):
        return "60"
    if directive == "worker_processes":
        return "1"
    if directive.endswith("_size"):
        return "1m"
    if {"URL", "URI"} & {*words} and not before:
        return f"http://{_ADDRESS}"
    return name.lower().replace("_", "-")
