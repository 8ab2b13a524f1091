"""Say what fills each process of a running nginx, from one look. nginx is only read.

PID is the master or a pid file, for all processes; or one worker; or a core file.
The server may be busy, and needs no restart.

    proberlib memory /run/nginx.pid
    proberlib memory core.4711 --html memory.html

Exit status: 0, or 2 if there is no account.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from proberlib.accounting.account import accounts
from proberlib.accounting.parts import MemoryAccount, ProcessAccount
from proberlib.errors import UsageError
from proberlib.report import memory
from proberlib.report.files import claim_reports, write_reports

_STDOUT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pid", metavar="PID", nargs="?")
    for name, what in ("json", "every part as JSON"), ("html", "one page with a tree map"):
        add(f"--{name}", metavar="FILE", nargs="?", const=_STDOUT, help=f"also write {what}; with no FILE, print it")
    add("--show-contents", action="store_true", help="show what may be secret: keys, and the text in lost blocks")
    add("--read-swap", action="store_true", help="read a heap even if that brings much of it back from swap")
    add("--root", metavar="DIR", help="for a core file: a folder with the files of its machine or container")


def run(args: argparse.Namespace) -> int:
    wanted = {name: place for name in ("json", "html") if (place := getattr(args, name)) is not None}
    pid = args.pid
    if pid is None and len(wanted) == 1 and _STDOUT not in wanted.values():
        # In `memory --json PID`, the pid was taken for the file.
        [(name, pid)] = wanted.items()
        wanted[name] = _STDOUT
    if pid is None:
        raise UsageError("name a PID, a pid file or a core file, as in: proberlib memory /run/nginx.pid")
    printed = [name for name, place in wanted.items() if place == _STDOUT]
    if len(printed) > 1:
        raise UsageError("only one of --json and --html can be printed; give the other a FILE")
    paths = {name: Path(place) for name, place in wanted.items() if place != _STDOUT}
    claim_reports(paths)

    processes: list[ProcessAccount] = []
    for process in accounts(pid, show_contents=args.show_contents, read_swap=args.read_swap, root=args.root):
        if not printed:
            print(("\n" if processes else "") + memory.as_text(process), flush=True)
        processes.append(process)
    account = MemoryAccount(processes)
    for name in printed:
        print(_render(name, account), end="", flush=True)
    write_reports({path: _render(name, account) for name, path in paths.items()})
    return 0


def _render(name: str, account: MemoryAccount) -> str:
    if name == "json":
        return memory.as_json(account)
    # Its template engine takes long to load.
    from proberlib.report import memory_html

    return memory_html.render(account)
