"""Servers that a watch must pass or convict, and two ways to watch them that work on a machine of any speed."""

import os
import subprocess
import threading
from contextlib import contextmanager, suppress
from typing import NamedTuple

import proberlib
from proberlib.verdict.decide import Policy, decide
from proberlib.watching.server import WatchedServer
from tests import support

DEADLINE = 120
_CACHE = "proxy_cache_path cache keys_zone=pages:4m;"
_PASS = "proxy_pass http://127.0.0.1:@PORT@/origin"


class Case(NamedTuple):
    location: str
    http: str = ""
    tls: bool = False
    keep_alive: bool = False
    workers: int = 1


# ci/bench repeats these.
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
def busy(server, case, seconds=300, path="/"):
    url = f"{'https' if case.tls else 'http'}://127.0.0.1:{server.port}{path}"
    command = [support.AB, "-qr", "-c8", f"-t{seconds}", "-n5000000", *["-k"] * case.keep_alive, url]
    with subprocess.Popen(command, env={**os.environ, **support.WITH_LIBRARIES}, stdout=subprocess.DEVNULL) as clients:
        try:
            yield
        finally:
            clients.kill()


def start_lua(folder, code="", init="", http="", env=None):
    http = f"{support.LUA['http']} {http} init_worker_by_lua_block {{ T = {{}} {init} }}"
    case = Case(f"content_by_lua_block {{ {code} }}", http, keep_alive=True)
    return start(case, folder, load=support.LUA["load"], env={**support.LUA["env"], **(env or {})})


@contextmanager
def repeating(action):
    done = threading.Event()

    def repeat():
        while not done.wait(0.002):
            with suppress(OSError):
                action()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def watch_until(server, condition, **options):
    """One real watch, which ends as soon as its report so far meets the condition."""
    return proberlib.watch(server.pid, DEADLINE, every=0.02, until=condition, check=False, **options)


class InSteps:
    """A watch on a clock of its own, on which each step takes a second. Slow jobs need not save up their time."""

    def __init__(self, server, ignore=(), *, show_contents=False, longest_job=DEADLINE):
        self._longest_job = longest_job
        self._watched = WatchedServer(server.pid, ignore, show_contents=show_contents)
        self._seconds = 0

    def take(self, steps, action=None, times=1):
        """Before each look, `action` is called so many times."""
        for _ in range(steps):
            for _ in range(times if action else 0):
                action()
            for job in self._watched.look(self._seconds):
                self._finish(job)
            self._seconds += 1
        return self

    def _finish(self, job):
        while job.allowance < self._longest_job:
            job.run()
            if not job.was_given_up:
                return

    def report(self):
        return decide(self._watched.observed(self._seconds, is_final=True), Policy())


def found(report):
    return {finding.gauge: "\n".join(finding.evidence) for finding in report.findings}


def states(report):
    return {row.key.gauge: row.trend for row in report.run.watched.rows if row.key.process == "worker"}
