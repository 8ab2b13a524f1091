"""prober_fakesrv: the fake upstream as a program, with the shell harness's command line."""

from __future__ import annotations

import argparse
import asyncio
import os
import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from proberlib.cli.edge import run_command
from proberlib.cli.helper import integer
from proberlib.errors import UsageError
from proberlib.upstream.journal import Journal
from proberlib.upstream.listener import LOOPBACK, listen
from proberlib.upstream.script import IDLE_MS, load_script
from proberlib.upstream.service import Service

_EPILOG = """example:
  prober_fakesrv -script backend -portfile backend.port -journal backend.jsonl &

exit status: 0 stopped by SIGTERM or SIGINT, 1 it could not serve, 2 bad usage or a script that does not load"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prober_fakesrv",
        description="Serve as an upstream that misbehaves as its script says.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-script", metavar="PATH", type=Path, required=True, help="the protocol, the stored values and the faults")
    add("-listen", metavar="HOST:PORT", default=f"{LOOPBACK}:0", help="default: %(default)s, which takes a free port")
    add("-portfile", metavar="PATH", type=Path, help="gets the port, once connections are accepted")
    add("-journal", metavar="PATH", type=Path, help="gets one line of JSON for each event")
    add("-errfile", metavar="PATH", type=Path, help="takes the place of stderr")
    add("-idle-ms", metavar="N", default=str(IDLE_MS), help="the least quiet time for on=idle (default: %(default)s)")
    return parser


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    # An empty host would mean every interface.
    if not (host := host.strip("[]")) or not host.isascii():
        raise UsageError(f"-listen takes HOST:PORT, not {text!r}")
    return host, integer(port, "-listen's port", 0, 65535)


def _serve(options: argparse.Namespace) -> int:
    if options.errfile:
        with options.errfile.open("w") as errors:
            os.dup2(errors.fileno(), sys.stderr.fileno())
    script, address = load_script(options.script), _address(options.listen)
    script.idle_ms = integer(options.idle_ms, "-idle-ms", most=2**31 - 1)
    with ExitStack() as stack:
        loop = stack.enter_context(closing(asyncio.SelectorEventLoop()))
        for signum in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signum, loop.stop)
        failures: list[BaseException] = []

        def fail(_: object, context: dict[str, BaseException]) -> None:
            # Drivers judge by the journal, so serving on after it could not be written would mislead them.
            failures.append(context["exception"])
            loop.stop()

        loop.set_exception_handler(fail)
        listener = stack.enter_context(listen(*address))
        journal = Journal(stack.enter_context(options.journal.open("w")) if options.journal else None)
        service = stack.enter_context(closing(Service(loop, listener, script, journal)))
        if options.portfile:
            options.portfile.write_text(f"{service.port}\n")
        loop.run_forever()
        if failures:
            raise failures[0]
    return 0


def main() -> int:
    options = _parser().parse_args()
    return run_command("prober_fakesrv", lambda: _serve(options), error_status=1, usage_status=2)
