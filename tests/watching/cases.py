"""Busy servers that a watch must pass or convict. ci/bench repeats the healthy ones."""

import os
import subprocess
from contextlib import contextmanager
from typing import NamedTuple

import proberlib
from tests import support

_CACHE = "proxy_cache_path cache keys_zone=pages:4m;"
_PASS = "proxy_pass http://127.0.0.1:@PORT@/origin"


class Case(NamedTuple):
    location: str
    http: str = ""
    tls: bool = False
    keep_alive: bool = False
    workers: int = 1


HEALTHY = {
    "static": Case("root html;"),
    "keepalive": Case(support.OK, keep_alive=True, workers=2),
    "tls": Case(support.OK, "ssl_session_cache shared:sessions:1m; ssl_session_tickets off;", tls=True),
    "proxy": Case(f"{_PASS};"),
    "proxy-cache": Case(f"{_PASS}; proxy_cache pages; proxy_cache_key $request_id; proxy_cache_valid 1h;", _CACHE),
    "cache-that-fills": Case("leak malloc first=300;"),
    "freed-by-timer": Case("leak deferred hold=20;"),
}


def start(case, folder, tls=None, *, load=(), env=None, main=""):
    """As an operator's server runs: without our tunables."""
    parts = tls if case.tls else {"listen": "", "server": ""}
    text = support.conf(
        case.location,
        main=main,
        events="worker_connections 1024;",
        http=f"access_log off; {case.http}",
        server=f"{parts['server']} location = /origin {{ {support.OK} }}",
        listen=parts["listen"],
        workers=case.workers,
    )
    (folder / "watched.conf").write_text(text)
    load = list(load) or [support.LEAKY] * ("leak" in case.location + case.http)
    support.skip_if_modules_cannot_load(*load)
    return proberlib.Server.start(folder / "watched.conf", load=load, env=env, tunables=False)


@contextmanager
def busy(server, case, seconds=60):
    url = f"{'https' if case.tls else 'http'}://127.0.0.1:{server.port}/"
    command = [support.AB, "-qr", "-c8", f"-t{seconds}", "-n5000000", *["-k"] * case.keep_alive, url]
    with subprocess.Popen(command, env={**os.environ, **support.WITH_LIBRARIES}, stdout=subprocess.DEVNULL) as clients:
        try:
            yield
        finally:
            clients.kill()
