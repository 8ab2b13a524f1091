"""The servers that suites expect to find running, and for which the fake upstream can stand in."""

from __future__ import annotations

import re
from typing import NamedTuple


class UsualStore(NamedTuple):
    protocol: str
    usual_port: int
    word: str
    """What the names of its variables, directives and libraries have in them."""
    offset: int
    """On a network that is not our own, its port is this far above the server's."""

    @property
    def variable(self) -> str:
        return f"TEST_NGINX_{self.protocol.upper()}_PORT"


STORES = (UsualStore("redis", 6379, "redis", 5), UsualStore("memcached", 11211, "memc", 6))
PORT_VARIABLE = re.compile(r"TEST_NGINX_(?!SERVER_|CLIENT_|RAND_)\w+_PORT_?[0-9]*")


def store_named_by(variable: str) -> UsualStore | None:
    if not PORT_VARIABLE.fullmatch(variable):
        return None
    return next((store for store in STORES if store.word in variable.lower()), None)
