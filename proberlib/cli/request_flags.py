"""The flags that say what a hunt sends."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from proberlib.errors import UsageError
from proberlib.hunting.workload import Shape, Workload, from_flags
from proberlib.text import read_up_to
from proberlib.traffic.access_log import MOST_REQUESTS, read_access_log
from proberlib.traffic.request import NUMBER
from proberlib.traffic.request_file import MAX_REQUEST_BYTES, read_request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to send", f"{NUMBER} in any of these is a new number each time.").add_argument
    add("--path", action="append", default=[], help="what to request; repeatable (/)")
    add("--host", metavar="NAME", help="the Host and the SNI")
    add("--header", metavar="'NAME: VALUE'", action="append", default=[], help="add a header; repeatable")
    add("--method", help="the method of every request to a path")
    add("--body", metavar="TEXT|@FILE", help="what a POST carries, or the message of a stream or a WebSocket")
    add(
        "--request",
        metavar="FILE[,FILE...]",
        action="append",
        default=[],
        help="also repeat this raw HTTP request, or these in order; repeatable; alone with --op request",
    )
    add("--from-log", metavar="FILE", help=f"also take up to {MOST_REQUESTS} different requests from this access log")


def shape(args: argparse.Namespace) -> Shape:
    asked = Shape(args.host, tuple(map(_header, args.header)), args.method, _body(args.body))
    asked.for_path("/")
    return asked


def workloads(args: argparse.Namespace) -> list[Workload]:
    sequences = [[read_request(path) for path in _sequence(text)] for text in args.request]
    asked = shape(args)
    given = from_flags(args.path, sequences, asked) if args.path or sequences or args.from_log is None else []
    if args.from_log is None:
        return given
    logged = read_access_log(Path(args.from_log))
    for note in logged.notes:
        print(f"proberlib hunt: {note}", file=sys.stderr)
    return [*given, *(Workload.of_logged(request, asked) for request in logged.requests)]


def are_given(args: argparse.Namespace) -> bool:
    return bool(args.path or args.request or args.from_log)


def files(args: argparse.Namespace) -> list[Path]:
    """All that these flags name, which a report must not overwrite."""
    others = [_body_file(args.body), args.from_log and Path(args.from_log)]
    return [*(path for text in args.request for path in _sequence(text)), *filter(None, others)]


def _sequence(text: str) -> list[Path]:
    names = [text] if os.path.exists(text) else text.split(",")
    if not all(names):
        raise UsageError(f"--request wants a file, or several with commas between them, not {text!r}")
    return [Path(name) for name in names]


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise UsageError(f"--header wants 'NAME: VALUE', not {text!r}")
    return name, value


def _body_file(text: str | None) -> Path | None:
    return Path(text[1:]) if text and text.startswith("@") and not text.startswith(NUMBER) else None


def _body(text: str | None) -> bytes | None:
    if path := _body_file(text):
        return read_up_to(path, MAX_REQUEST_BYTES)
    return None if text is None else os.fsencode(text)
