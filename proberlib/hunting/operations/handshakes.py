"""How the operations connect to a TLS listener. They share what is found out about it, and its sessions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from proberlib.conf.hazards import code_of
from proberlib.server.boot import OwnServer
from proberlib.server.target import Target
from proberlib.traffic.connection import Endpoint

_OF_THE_VERSION = re.compile(r"ssl_protocol\b|ssl_cipher\b")
_ONLY_PASS_IT_ON = ("log_format", "_header", "_param")


class Handshakes(NamedTuple):
    """Two ways to the same listener. Without TLS, they are alike."""

    full: Endpoint
    resumed: Endpoint


_known: WeakKeyDictionary[Target, dict[tuple[Endpoint, tuple[int, ...]], Handshakes]] = WeakKeyDictionary()


def handshakes_with(target: Target, endpoint: Endpoint, workers: Sequence[int]) -> Handshakes:
    """New workers may have another conf, so all is found out again for them."""
    if not endpoint.tls:
        return Handshakes(endpoint, endpoint)
    known, key = _known.setdefault(target, {}), (endpoint, tuple(workers))
    if key not in known:
        known[key] = _find_out(target, endpoint)
    return known[key]


def _find_out(target: Target, endpoint: Endpoint) -> Handshakes:
    from proberlib.traffic.tls import Sessions

    full = endpoint.with_quick_handshakes(target.timeout)
    resumed = full._replace(sessions=Sessions(may_use_tls_1_2=_treats_versions_alike(target)))
    # OpenSSL sets a few things up at the first such handshakes, which would show as growth in the middle of a trial.
    with suppress(OSError):
        for _ in range(2):
            resumed.connect(target.timeout, offer_http2=endpoint.protocol == "http2").close()
    return Handshakes(full, resumed)


def _treats_versions_alike(target: Target) -> bool:
    """A conf may let an older version of TLS connect, and then turn its requests away. To log the version is fine."""
    if not isinstance(target, OwnServer):
        return False
    others = (directive for directive in target.conf.walk() if not directive.name.endswith(_ONLY_PASS_IT_ON))
    for directive in others:
        if any(map(_OF_THE_VERSION.search, [*directive.arguments, code_of(directive, target.folder)])):
            return False
    return True
