"""What to do about each thing that the doctor can find wrong.

Our own errors are told apart by their type. Only what nginx, the loader and valgrind print is matched as text.
"""

from __future__ import annotations

import os
import re
import shlex
import stat
from collections.abc import Mapping
from pathlib import Path

from proberlib.probe.gauges import UnavailableKind
from proberlib.server.binary import NoModule, NoNginx, NotBuilt
from proberlib.server.reload import StillRetiring

_SAID_BY_THE_LOADER = {
    "error while loading shared libraries": "install that library, or put its folder in LD_LIBRARY_PATH",
}
_SAID_BY_NGINX = {
    r"version \d+ instead of": "build the module from the source of this very nginx version",
    "not binary compatible": "build the module with the configure arguments that `nginx -V` shows",
    "undefined symbol": "first --load the module that defines that symbol, or use an nginx that has it built in",
    "cannot open shared object file": "install that library, or put its folder in LD_LIBRARY_PATH",
    r"dlopen\(\)": "give --load the .so file that `make modules` built for this kind of machine",
    "unknown directive": "correct its spelling, or --load the module that defines it",
    "is not allowed here": "move it from --location to --http, or the other way round",
}
_SAID_BY_VALGRIND = {
    "(?i)unknown option|bad option|suppressions": "correct VALGRIND_OPTS, ~/.valgrindrc or ./.valgrindrc",
    "Private file creation failed|file descriptor limit": "lower the descriptor limit first: ulimit -n 65536",
    "redirection": "apt-get install libc6-dbg",
}
_BY_KIND = {
    UnavailableKind.FOREIGN_ALLOCATOR: "use a build with glibc's own allocator, and no PROBER_VALGRIND",
    UnavailableKind.NO_GLIBC: "use a glibc system, such as a Debian container",
    UnavailableKind.NO_TUNABLES: "leave out --no-tunables, PROBER_TUNABLES=0 and `tunables = 0` in setup.cfg",
    UnavailableKind.NO_ZONE: "declare one of your module's zones with --http, to try them",
    UnavailableKind.BUSY: "give a slow host more time with PROBER_TIMEOUT_SCALE=10, or find what keeps the worker busy",
    UnavailableKind.NO_SYMBOLS: "name a 64-bit build that can load dynamic modules with --nginx",
    UnavailableKind.DENIED: "sysctl kernel.yama.ptrace_scope=1, after a reboot if it is 3; or let the sandbox ptrace",
}


def for_nginx(error: Exception) -> str:
    if isinstance(error, NoNginx):
        return "apt-get install nginx, or name a binary with --nginx or PROBER_NGINX"
    if isinstance(error, NotBuilt):
        return "build it there, correct PROBER_ROOT or PROBER_BUILD, or use --nginx"
    otherwise = "name an executable nginx with --nginx, which beats PROBER_NGINX and setup.cfg"
    return _first_match(_SAID_BY_THE_LOADER, str(error), otherwise)


def for_boot(error: Exception) -> str:
    if isinstance(error, NoModule):
        return "give --load the module's path, or install its package (apt-cache search libnginx-mod)"
    return _first_match(_SAID_BY_NGINX, str(error), "correct what the message names")


def for_reload(error: Exception) -> str:
    if isinstance(error, StillRetiring):
        return "mark the module's long timers `cancelable`, or stop them once `ngx_exiting` is set"
    return "see why with `proberlib hunt --op reload` and the same flags"


def for_valgrind(output: str) -> str:
    return _first_match(_SAID_BY_VALGRIND, output, "run `valgrind true` to see its whole message")


def for_gauges(kind: UnavailableKind, nginx: Path) -> str:
    # The kernel hides the memory of a program that gains privileges, and glibc ignores its tunables.
    if kind in (UnavailableKind.DENIED, UnavailableKind.NO_TUNABLES) and _gains_privileges(nginx):
        copy = f"install {shlex.quote(str(nginx))} plain-nginx"
        return f"give --nginx a copy without setuid, setgid or file capabilities: {copy}"
    if kind is UnavailableKind.DENIED and os.geteuid() == 0:
        return "give root the capability CAP_SYS_PTRACE, in Docker with --cap-add SYS_PTRACE"
    return _BY_KIND.get(kind, "try another build with --nginx, such as the distribution's")


def _first_match(cures: Mapping[str, str], output: str, otherwise: str) -> str:
    for pattern, cure in cures.items():
        if re.search(pattern, output):
            return cure
    return otherwise


def _gains_privileges(program: Path) -> bool:
    try:
        return bool(
            program.stat().st_mode & (stat.S_ISUID | stat.S_ISGID) or os.getxattr(program, "security.capability")
        )
    except OSError:
        return False
