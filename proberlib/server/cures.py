"""What to do about each thing that the doctor can find wrong. In each table, the first pattern that matches wins."""

from __future__ import annotations

import os
import re
import shlex
import stat
from collections.abc import Mapping
from pathlib import Path

NGINX = {
    "^no nginx found": "apt-get install nginx, or name a binary with --nginx or PROBER_NGINX",
    "^no executable .*/objs/(nginx|angie)$": "build it there, correct PROBER_ROOT or PROBER_BUILD, or use --nginx",
    "error while loading shared libraries": "install that library, or put its folder in LD_LIBRARY_PATH",
    "": "name an executable nginx with --nginx, which beats PROBER_NGINX and setup.cfg",
}
BOOT = {
    "^no module ": "give --load the module's path, or install its package (apt-cache search libnginx-mod)",
    r"version \d+ instead of": "build the module from the source of this very nginx version",
    "not binary compatible": "build the module with the configure arguments that `nginx -V` shows",
    "undefined symbol": "first --load the module that defines that symbol, or use an nginx that has it built in",
    "cannot open shared object file": "install that library, or put its folder in LD_LIBRARY_PATH",
    r"dlopen\(\)": "give --load the .so file that `make modules` built for this kind of machine",
    "unknown directive": "correct its spelling, or --load the module that defines it",
    "is not allowed here": "move it from --location to --http, or the other way round",
    "without answering": "see why with `proberlib hunt` and the same flags, or give a --location that answers",
    "": "correct what the message names",
}
RELOAD = {
    "still shutting down": "mark the module's long timers `cancelable`, or stop them once `ngx_exiting` is set",
    "": "see why with `proberlib hunt --op reload` and the same flags",
}
GAUGES = {
    "does not allocate from glibc": "use a build with glibc's own allocator, and no PROBER_VALGRIND",
    "does not run on glibc": "use a glibc system, such as a Debian container",
    "GLIBC_TUNABLES": "leave out --no-tunables, PROBER_TUNABLES=0 and `tunables = 0` in setup.cfg",
    "no shared-memory zone": "declare one of your module's zones with --http, to try them",
    "CAP_SYS_PTRACE": "give root that capability, in Docker with --cap-add SYS_PTRACE",
    "ptrace_scope": "sysctl kernel.yama.ptrace_scope=1, after a reboot if it is 3; or allow ptrace in the sandbox",
    "came to rest": "give a slow host more time with PROBER_TIMEOUT_SCALE=10, or find what keeps the worker busy",
    "exports its symbols": "name a 64-bit build that can load dynamic modules with --nginx",
    "": "try another build with --nginx, such as the distribution's",
}
VALGRIND = {
    "not installed": "apt-get install valgrind",
    "(?i)unknown option|bad option|suppressions": "correct VALGRIND_OPTS, ~/.valgrindrc or ./.valgrindrc",
    "Private file creation failed|file descriptor limit": "lower the descriptor limit first: ulimit -n 65536",
    "redirection": "apt-get install libc6-dbg",
    "": "run `valgrind true` to see its whole message",
}


def cure(table: Mapping[str, str], trouble: str) -> str:
    return next(text for pattern, text in table.items() if re.search(pattern, trouble))


def for_gauges(reason: str, nginx: Path) -> str:
    # The kernel hides the memory of a program that gains privileges, and glibc ignores its tunables.
    if re.search("GLIBC_TUNABLES|(?i:ptrace)|uid", reason) and _gains_privileges(nginx):
        copy = f"install {shlex.quote(str(nginx))} plain-nginx"
        return f"give --nginx a copy without setuid, setgid or file capabilities: {copy}"
    return cure(GAUGES, reason)


def _gains_privileges(program: Path) -> bool:
    try:
        return bool(
            program.stat().st_mode & (stat.S_ISUID | stat.S_ISGID) or os.getxattr(program, "security.capability")
        )
    except OSError:
        return False
