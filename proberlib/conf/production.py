"""Edits that let a conf written for another machine boot here, without root and beside a live nginx."""

from __future__ import annotations

import grp
import os
import pwd
import resource
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from proberlib.conf.listeners import LOOPBACK, listeners
from proberlib.conf.tree import Conf

_LISTENERS = "listeners moved to loopback ports"
_PROCESSES = "process settings that cannot hold here"
_NEED_THE_REAL_ADDRESS = ("ipv6only", "setfib", "accept_filter")
_OF_OTHER_SYSTEMS = ("kqueue", "eventport", "/dev/poll", "rtsig")
_CAP_SYS_PTRACE = 19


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


def fit_system(conf: Conf, configured: Mapping[str, str]) -> None:
    """These only choose how nginx waits for the kernel. `configured` is from `nginx -V`."""
    why = "ways to wait that this nginx lacks left out"
    for directive in list(conf.walk("aio")):
        option = {"on": "with-file-aio", "threads": "with-threads"}.get(directive.first.partition("=")[0])
        if option and option not in configured:
            directive.remove(why=why)
    for events in conf.blocks("events"):
        for directive in events.children("use"):
            if directive.first in _OF_OTHER_SYSTEMS:
                directive.remove(why=why)


def _can_run_workers_as(user_and_group: Sequence[str]) -> bool:
    """Only root can switch users. To read the workers it then needs CAP_SYS_PTRACE, which containers lack."""
    with suppress(KeyError, IndexError):
        pwd.getpwnam(user_and_group[0]), grp.getgrnam(user_and_group[-1])
        effective = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
        return os.geteuid() == 0 and bool(int(effective, 16) >> _CAP_SYS_PTRACE & 1)
    return False


def find_modules(conf: Conf, folders: Sequence[Path], is_built_in: Callable[[str], bool]) -> None:
    """A relative path starts at the prefix of the installed nginx, and an absolute one may be another system's."""
    for directive in conf.children("load_module"):
        written = [start / directive.first for start in (conf.prefix, *conf.folders) if start]
        candidates = [*written, *(folder / written[0].name for folder in folders)]
        if found := next(filter(os.path.exists, candidates), None):
            directive.replace(str(found), why="modules found in this nginx's folder")
        elif is_built_in(written[0].stem):
            directive.remove(why="modules left out that this nginx has built in")
        else:
            directive.remove(why="missing modules left out")
            conf.gaps.append(f"the module {directive.first} ({conf.place_of(directive)})")


def lift_rate_limits(conf: Conf) -> None:
    """The limits are still counted, but no longer keep a hunt from the code behind them. It needs nginx 1.17.6."""
    for name in "limit_req", "limit_conn":
        if any(directive for http in conf.blocks("http") for directive in http.walk(name)):
            conf.force(f"{name}_dry_run", "on", why="rate limits are counted but not enforced")
