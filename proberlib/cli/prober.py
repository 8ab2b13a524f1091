"""Run rule files against a server and print TAP.

Each case sends exact bytes, then judges the response, the server's gauges and its error log.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable

from proberlib import tap
from proberlib.cli.edge import run_command
from proberlib.errors import UsageError
from proberlib.probe.document import PROBE_URI
from proberlib.probe.link import RunnerLink
from proberlib.rules import arguments
from proberlib.rules.load import DEFAULT_TIMEOUT_MS, load
from proberlib.rules.runner import RunOptions, run_cases
from proberlib.settings import Settings
from proberlib.syntax import integer
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.request import build_request

_DAY_MS = 86_400_000
_EPILOG = r"""a rule file:
  name    a request leaves nothing behind
  send    GET / HTTP/1.1\r\nHost: prober\r\nConnection: close\r\n\r\n
  expect  status=200
  delta   fds == 0

Under `proberlib run` any nginx will do. Alone, the server needs a module that answers the probe URI.
docs/rule-files.md lists every directive.

exit status: 0 no case failed, 1 a case failed, 2 bad usage or a rule file that does not load"""


def _whole_number(high: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        try:
            return integer(os.fsencode(text), 1, high)
        except UsageError as error:
            raise argparse.ArgumentTypeError(error) from None

    return convert


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prober",
        description=__doc__,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-H", dest="host", metavar="IPV4", default="127.0.0.1", help="the server's address (%(default)s)")
    add("-p", dest="port", type=_whole_number(65535), default=18099, help="its port (%(default)s)")
    add("-u", dest="probe_uri", default=PROBE_URI, help="where its probe answers (%(default)s)")
    add(
        "-t",
        dest="timeout_ms",
        metavar="MS",
        type=_whole_number(_DAY_MS),
        default=DEFAULT_TIMEOUT_MS,
        help="the longest wait to connect, write or read (%(default)s)",
    )
    add("-e", dest="error_log", help="the server's error log ($PROBER_ERROR_LOG)")
    add("-v", dest="verbose", action="store_true", help="print each response's status and size")
    add("--check", action="store_true", help="only load the files")
    add("--tls", action="store_true", help="use TLS on every connection, without verifying")
    add("files", metavar="FILE", nargs="+", help="rule files, run in this order")
    return parser


def _scale(settings: Settings) -> int:
    # As in the shell harness, a rule run takes a bad scale as 1. `proberlib run` refuses it.
    try:
        return settings.scale
    except UsageError:
        return 1


def _run(options: argparse.Namespace) -> int:
    endpoint = Endpoint(arguments.ipv4(options.host), options.port, options.tls)
    build_request(options.probe_uri)  # Refuses a URI that cannot be sent, before the plan is printed.
    cases = load(options.files, options.timeout_ms)
    if options.check:
        count = len(options.files)
        tap.emit(*tap.comments(f"{len(cases)} cases parsed from {count} rule file{'' if count == 1 else 's'}"))
        return 0
    if not cases:
        raise UsageError(f"no cases in {', '.join(options.files)}; each begins with a name line")

    settings = Settings.from_environment(error_log=options.error_log or None)
    client = RunOptions(
        endpoint,
        options.timeout_ms / 1000,
        options.probe_uri,
        settings.error_log,
        RunnerLink.of(settings),
        _scale(settings),
        options.verbose,
    )
    return 1 if run_cases(cases, client, sys.stdout.buffer, sys.stderr.buffer) else 0


def main() -> int:
    verbose = "-v" in sys.argv
    return run_command("prober", lambda: _run(_parser().parse_args()), error_status=2, usage_status=2, verbose=verbose)
