"""What a conf may do on purpose that would otherwise be a bug. When in doubt, it is taken to do so."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from proberlib.conf.hazards import code_of
from proberlib.conf.tree import Conf, Directive

# With these statuses, nginx closes the connection and sends nothing.
_CLOSING = ("444", "499", "408")
_CODE_THAT_CLOSES = re.compile(r"\b(444|499|408|require|dofile)\b|HTTP_CLOSE|HTTP_REQUEST_TIMEOUT|ngx\.ERROR")


def may_close_without_reply(conf: Conf, prefix: Path, servers: Collection[Directive]) -> bool:
    """As `return 444` does, in one of these servers or else in any. Code that other code loads always may."""
    closing = conf.remembered(_servers_that_may_close, prefix)
    if servers:
        return None in closing or not closing.isdisjoint(servers)
    return bool(closing)


def _servers_that_may_close(conf: Conf, prefix: Path) -> set[Directive | None]:
    """None stands for a directive outside all servers."""
    found = set()
    for directive in conf.everything():
        if directive.removed:
            continue
        # An argument with blanks in it may be code too, as that of `perl` is.
        code = " ".join([code_of(directive, prefix), *(word for word in directive.arguments if " " in word)])
        if _names_a_closing_status(directive) or _CODE_THAT_CLOSES.search(code):
            found.add(next((outer for outer in directive.outwards() if outer.name == "server"), None))
    return found


def _names_a_closing_status(directive: Directive) -> bool:
    if directive.name in ("error_page", "try_files"):
        return any(f"={status}" in directive.arguments for status in _CLOSING)
    is_no_status = directive.name == "listen" or "header" in directive.name
    return not is_no_status and any(re.split("[=:]", word)[-1] in _CLOSING for word in directive.arguments)


def runs_lua(conf: Conf) -> bool:
    return any("_by_lua" in directive.name for directive in conf.everything())


def declares_an_encoding(conf: Conf, prefix: Path) -> bool:
    """It then counts on files or upstreams that are compressed already, which ours are not."""
    return conf.remembered(_mentions_an_encoding, prefix)


def _mentions_an_encoding(conf: Conf, prefix: Path) -> bool:
    for directive in conf.everything():
        if not directive.removed and "content-encoding" in f"{directive} {code_of(directive, prefix)}".lower():
            return True
    return False


def keeps_whole_replies(conf: Conf) -> bool:
    """srcache copies a reply as it passes, to store it at the end."""
    return any(conf.walk("srcache_store"))
