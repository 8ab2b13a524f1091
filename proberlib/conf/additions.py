"""Adds what a conf needs to run in our prefix, and what the log gates need to see every alert."""

from __future__ import annotations

import os
import pwd
from collections.abc import Mapping
from pathlib import Path

from proberlib.conf.reader import read_conf
from proberlib.conf.tree import Conf, Directive

ERROR_LOG = "logs/error.log"
_BUILT_IN = "built-in paths moved into a temporary folder"
_WATCHED = "errors also go to the log that is checked"
_PROCESSES = "nginx runs as a child that can be read"
# The name in the configure argument --http-NAME-temp-path, which Angie shares.
_TEMP_PATHS = ("client-body", "proxy", "fastcgi", "uwsgi", "scgi")


def add_own_paths(conf: Conf, configured: Mapping[str, str]) -> None:
    """A distribution's nginx has built-in paths that lead to /var and /run. `configured` is from `nginx -V`."""
    for name in _TEMP_PATHS:
        directive = f"{name.replace('-', '_')}_temp_path"
        if f"http-{name}-temp-path" in configured and f"without-http_{name}_module" not in configured:
            conf.default(directive, directive.removesuffix("_path"), why=_BUILT_IN)
    if "http-acme-client-path" in configured and any(conf.walk("acme_client")):
        conf.default("acme_client_path", "acme_client", why=_BUILT_IN)
    if "http-log-path" in configured:
        for block in [*conf.blocks("http"), *conf.blocks("rtmp")]:
            if not block.children("access_log"):
                block.add("access_log", "logs/access.log", why=_BUILT_IN)
    if "pid-path" in configured and not conf.children("pid"):
        conf.add("pid", "logs/nginx.pid", why=_BUILT_IN)


def add_process_settings(conf: Conf, *, foreground: bool) -> None:
    if foreground and not conf.children("daemon"):
        conf.add("daemon", "off", why=_PROCESSES)
    # Workers then run as we do, as they would for an ordinary user. Root in a container cannot read `nobody`.
    if os.geteuid() == 0 and not conf.children("user"):
        conf.add("user", pwd.getpwuid(0).pw_name, why=_PROCESSES)
    # A binary upgrade passes on only the variables that the conf names.
    is_daemon = (conf.value("daemon") or "").lower() == "on"
    if is_daemon and not any(env.first == "GLIBC_TUNABLES" for env in conf.children("env")):
        conf.add("env", "GLIBC_TUNABLES", why=_PROCESSES)


def add_error_log(conf: Conf, prefix: Path) -> None:
    """A block with an `error_log` inherits none, so each such block gets ours beside its own."""
    ours = os.path.realpath(prefix / ERROR_LOG)
    for block in dict.fromkeys([conf, *(log.parent for log in conf.walk("error_log") if log.parent)]):
        logs = [log for log in block.children("error_log") if os.path.realpath(prefix / log.first) == ours]
        if not logs:
            block.add("error_log", ERROR_LOG, why=_WATCHED)
        elif all(_showing_alerts(log) != log.arguments for log in logs):
            logs[0].replace(*_showing_alerts(logs[0]), why=_WATCHED)


def _showing_alerts(log: Directive) -> tuple[str, ...]:
    """Its arguments without a level above crit, and without Angie's filters."""
    kept = [word for word in log.arguments[1:] if not word.startswith("filter=")]
    return log.first, *("crit" if word in ("emerg", "alert") else word for word in kept)


def add_modules(conf: Conf, load: str) -> None:
    """Load these modules first. One that the conf loads already is taken from our path instead."""
    why = "modules loaded"
    loaded = {Path(directive.first).name: directive for directive in conf.children("load_module")}
    first: list[str] = []
    passed = []
    for wanted in read_conf(Path(), load).children("load_module"):
        if same := loaded.get(Path(wanted.first).name):
            same.replace(wanted.first, why=why)
            passed.append(same)
            continue
        # It may be built upon one that the conf loads, such as NDK. So the conf's modules up to that one move too.
        for directive in loaded.values():
            if not directive.removed and not all(one.removed for one in passed):
                first.append(directive.first)
                directive.remove(why=why)
        first.append(wanted.first)
    for module in reversed(first):
        conf.add("load_module", module, why=why, at_start=True)
