"""Edits that let a conf written for another machine boot here, without root and beside a live nginx."""

from __future__ import annotations

import glob
import grp
import os
import pwd
import resource
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from proberlib.conf.listeners import LOOPBACK, listeners
from proberlib.conf.reader import Fill, read_conf, within
from proberlib.conf.syntax import quote
from proberlib.conf.tree import Conf

_LISTENERS = "listeners moved to loopback ports"
_PROCESSES = "process settings that cannot hold here"
_NEED_THE_REAL_ADDRESS = ("ipv6only", "setfib", "accept_filter")
_USUAL_HOMES = ("/etc/nginx", "/etc/angie", "/usr/local/nginx/conf", "/usr/local/openresty/nginx/conf")
_CAP_SYS_PTRACE = 19


def read_real_conf(path: Path, fill: Fill, configured: Mapping[str, str]) -> Conf:
    """A conf may be a copy of an installed tree, or one file of it. An include that finds nothing tries the other."""
    folder, installed = path.absolute().parent, Path(configured.get("conf-path", "/etc/nginx/nginx.conf")).parent

    def places(pattern: str) -> list[Path]:
        homes = [home for home in (installed, *map(Path, _USUAL_HOMES)) if Path(pattern).is_relative_to(home)]
        relative = [str(Path(pattern).relative_to(home)) for home in homes]
        copied = [within(folder)(name)[0] for name in relative]
        packaged = [within(installed)(name)[0] for name in (pattern, *relative) if not glob.has_magic(pattern)]
        return [*within(folder)(pattern), *copied, *packaged]

    conf = read_conf(path, fill=fill, places=places)
    if wrapper := _wrapper_for(conf):
        text = wrapper.format(f"include {quote(glob.escape(path.name))};")
        conf = read_conf(path.with_name(f"(around {path.name})"), text, fill=fill, places=places)
        conf.children("events")[0].why = "blocks put around a file that is only part of a conf"
    for include in conf.everything():
        if include.included and not glob.glob(str(places(include.first)[0])):
            found = include.included[0].path.parent / Path(include.first).name
            include.replace(str(found), why="missing includes found beside the conf or in nginx's own folder")
    return conf


def _wrapper_for(conf: Conf) -> str | None:
    """A file from sites-available has only servers, and a snippet only locations."""
    if conf.children("events", "http", "stream", "mail"):
        return None
    if conf.children("server"):
        return "events {{}} http {{ {} }}"
    if conf.children("location"):
        return "events {{}} http {{ server {{ {} }} }}"
    return None


def move_listeners(conf: Conf, ports: Iterator[int]) -> None:
    """Each address gets a port of its own, which its servers go on sharing."""
    for listener in listeners(conf, "http"):
        # Not every nginx can speak QUIC, and no request will use it.
        if listener.is_udp:
            for listen in listener.directives:
                listen.remove(why="quic listeners left out")
    for server in conf.blocks("http", "server"):
        if not server.children("listen"):
            # One that had only quic must not join the servers of port 80.
            had_quic = bool(server.children("listen", removed=True))
            server.add("listen", f"unix:{server.where}" if had_quic else "80", why=_LISTENERS)
    for listener, port in zip(listeners(conf), ports, strict=False):
        for listen in listener.directives:
            flags = [flag for flag in listen.arguments[1:] if flag.partition("=")[0] not in _NEED_THE_REAL_ADDRESS]
            listen.replace(f"{LOOPBACK}:{port}", *flags, why=_LISTENERS)


def fit_processes(conf: Conf) -> None:
    """Each of these would stop nginx, or make every worker log an alert."""
    for directive in conf.children("worker_priority", "worker_cpu_affinity"):
        directive.remove(why=_PROCESSES)
    for directive in conf.children("daemon"):
        directive.replace("off", why=_PROCESSES)
    for directive in conf.children("user"):
        if not _can_run_workers_as(directive.arguments):
            directive.remove(why=_PROCESSES)
    for name, limit in ("worker_rlimit_nofile", resource.RLIMIT_NOFILE), ("worker_rlimit_core", resource.RLIMIT_CORE):
        most = resource.getrlimit(limit)[1]
        if most == resource.RLIM_INFINITY:
            continue
        for directive in conf.children(name):
            if not directive.first.isdecimal() or int(directive.first) > most:
                directive.replace(str(most), why=_PROCESSES)


def _can_run_workers_as(user_and_group: Sequence[str]) -> bool:
    """Only root can switch users. To read the workers it then needs CAP_SYS_PTRACE, which containers lack."""
    with suppress(KeyError, IndexError):
        pwd.getpwnam(user_and_group[0]), grp.getgrnam(user_and_group[-1])
        effective = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
        return os.geteuid() == 0 and bool(int(effective, 16) >> _CAP_SYS_PTRACE & 1)
    return False


def find_modules(conf: Conf, folders: Sequence[Path]) -> None:
    """A relative path starts at the prefix of the installed nginx, and an absolute one may be another system's."""
    for directive in conf.children("load_module"):
        written = conf.file.path.absolute().parent / directive.first
        found = next(filter(os.path.exists, [written, *(folder / written.name for folder in folders)]), directive.first)
        directive.replace(str(found), why="modules found in this nginx's folder")


def lift_rate_limits(conf: Conf) -> None:
    """The limits are still counted, but no longer keep a hunt from the code behind them. It needs nginx 1.17.6."""
    for name in "limit_req", "limit_conn":
        if any(directive for http in conf.blocks("http") for directive in http.walk(name)):
            conf.force(f"{name}_dry_run", "on", why="rate limits are counted but not enforced")
