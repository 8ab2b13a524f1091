"""What a conf may do on purpose that would otherwise be a bug. When in doubt, it is taken to do so."""

from __future__ import annotations

import re
from pathlib import Path

from proberlib.conf.hazards import code_of
from proberlib.conf.tree import Conf

_CLOSES = re.compile(r"\b444\b|HTTP_CLOSE|ngx\.ERROR|\b(require|dofile)\b")


def _texts(conf: Conf, prefix: Path) -> list[str]:
    return [f"{directive} {code_of(directive, prefix)}" for directive in conf.everything() if not directive.removed]


def may_close_without_reply(conf: Conf, prefix: Path) -> bool:
    """As `return 444` does. Code that other code loads is not read, and so it may."""
    return any(map(_CLOSES.search, _texts(conf, prefix)))


def declares_an_encoding(conf: Conf, prefix: Path) -> bool:
    """It then counts on files or upstreams that are compressed already, which ours are not."""
    return any("content-encoding" in text.lower() for text in _texts(conf, prefix))


def keeps_whole_replies(conf: Conf) -> bool:
    """srcache copies a reply as it passes, to store it at the end."""
    return any(conf.walk("srcache_store"))
