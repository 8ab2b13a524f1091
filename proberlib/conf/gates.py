"""Lets a hunt's client through a real conf's gates. Each check still runs, and then so does the code behind it."""

from __future__ import annotations

import base64
from contextlib import suppress
from pathlib import Path

from proberlib.conf.listeners import LOOPBACK
from proberlib.conf.tree import Conf, Directive
from proberlib.errors import UsageError
from proberlib.text import read_up_to

PASSWORD = ("Authorization", f"Basic {base64.b64encode(b'proberlib:proberlib').decode()}")
"""The header of the user that is added to each password file."""
WHY_USERS = "password files copied, with one more user"
_OUR_USER = b"proberlib:{PLAIN}proberlib\n"
_MAX_PASSWORD_BYTES = 1 << 20


def open_to_us(conf: Conf) -> None:
    for block in dict.fromkeys(rule.parent for rule in conf.walk("allow")):
        if block and _keeps_us_out(block):
            block.add("allow", LOOPBACK, why="lists of allowed addresses given loopback", at_start=True)
    for directive in conf.walk("ssl_verify_client"):
        if directive.first == "on":
            directive.replace("optional", why="client certificates made optional")
    for directive in conf.walk("auth_basic_user_file"):
        if "$" not in directive.first:
            users = _OUR_USER + _users_in(conf.folder / directive.first)
            name = conf.attach(f"proberlib-users-{len(conf.attached)}", users)
            directive.replace(name, why=WHY_USERS)


def _keeps_us_out(block: Directive) -> bool:
    # Under `satisfy any`, an allowed address would skip the other checks, and their code.
    satisfies = [block.effective("satisfy"), *block.walk("satisfy")]
    if any(directive and directive.first == "any" for directive in satisfies):
        return False
    rules = [rule for rule in block.children("allow", "deny") if rule.first in ("all", LOOPBACK)]
    return bool(rules) and rules[0].name == "deny"


def _users_in(path: Path) -> bytes:
    """The user may give the password of one of them with --header."""
    with suppress(UsageError, OSError):
        if path.is_file():
            return read_up_to(path, _MAX_PASSWORD_BYTES)
    return b""


def asks_for_a_password(block: Directive) -> bool:
    directive = block.effective("auth_basic")
    return directive is not None and directive.first != "off"
