"""The flags that say what a hunt sends."""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from proberlib.errors import UsageError
from proberlib.hunting.plan.workload import Base, PathWorkload, Seen, Workload, from_flags
from proberlib.text import read_up_to
from proberlib.traffic.access_log import MOST_REQUESTS, read_access_log
from proberlib.traffic.request import NUMBER, Request
from proberlib.traffic.request_file import MAX_REQUEST_BYTES, read_request

if TYPE_CHECKING:
    from proberlib.server.spec import ServerSpec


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


class Asked(NamedTuple):
    given: list[Workload]
    """The paths and requests that the user named, and those of a log."""
    root: PathWorkload | None
    """The workload for `/`, unless the user named paths or requests. Every location then gets a request like it."""

    @property
    def requests(self) -> list[Request]:
        return [request for workload in filter(None, [self.root, *self.given]) for request in workload.requests]


def read(args: argparse.Namespace) -> Asked:
    base = Base(args.host, tuple(map(_header, args.header)), args.method, _body(args.body))
    root = PathWorkload.of_path("/", base)
    sequences = [[read_request(path) for path in _sequence(text)] for text in args.request]
    given = from_flags(args.path, sequences, base)
    if args.from_log is not None:
        logged = read_access_log(Path(args.from_log))
        for note in logged.notes:
            print(f"proberlib hunt: {note}", file=sys.stderr)
        given += [PathWorkload.of_logged(request, base) for request in logged.requests]
        # The log says what the server is for, and `/` may be no part of that.
        root = replace(root, is_guessed=True, seen=Seen.SERVED)
    return Asked(given, None if args.path or args.request else root)


def without_harm(asked: Asked, spec: ServerSpec, named_method: str | None) -> Asked:
    """Leaves out the logged requests that could do harm. A method that the user asked for is sent or refused."""
    # --help has no use for what boots a server.
    from proberlib.server import hunted

    kept, left_out = [], set()
    for workload in asked.given:
        methods = {request.method for request in workload.requests}
        is_logged = workload.seen is not None and named_method is None
        if is_logged and not all(hunted.is_harmless(spec, method) for method in methods):
            left_out |= methods
        else:
            kept.append(workload)
    if left_out:
        note = f"{', '.join(sorted(left_out)[:9])} left out, which could change real data; send one with --request"
        if not kept:
            raise UsageError(f"the access log has no request to send; {note}")
        print(f"proberlib hunt: {note}", file=sys.stderr)
    harmless = asked._replace(given=kept)
    for request in harmless.requests:
        hunted.check_method(spec, request.method)
    return harmless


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
