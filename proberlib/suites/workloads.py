"""A block as a hunt takes it: a server to boot, and workloads."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from proberlib.conf.lua_sources import Excerpt
from proberlib.conf.placeholders import BACKEND_PORT
from proberlib.conf.tree import Conf
from proberlib.hunting.plan.workload import Base, BlockWorkload, PathWorkload, Workload
from proberlib.process.confinement import Confinement
from proberlib.server.spec import Context, ServerSpec
from proberlib.server.target import LOOPBACK
from proberlib.suites import layout
from proberlib.suites.block import Block
from proberlib.suites.expectations import ANY_STATUS, expects_script_errors
from proberlib.suites.outline import MAX_FILE_BYTES, Heading, read_headings
from proberlib.suites.requests import exchanges
from proberlib.suites.stage import Stage, project_of
from proberlib.text import read_up_to
from proberlib.traffic.connection import Endpoint
from proberlib.traffic.exchange import Exchange
from proberlib.traffic.request import NO_STATUS, Request
from proberlib.traffic.request_head import split_head

_CLOSED = 444
_BAD_GATEWAY = 502
# A block that has one of these is a test of what happens when nobody listens.
_MEANT_TO_FAIL = re.compile(
    r"(?i)refused|bad gateway|connect\\?\(\\?\).{0,60} failed|could not be resolved|_next_upstream\b|\sbackup;"
)
_KEEPS_FILES = re.compile(r"(?m)^[^#\n]*\b(client_body_in_file_only\s+on|upload_store)\b")
_ADDED_BY_CLIENTS = ("host", "connection", "content-length", "transfer-encoding")


def server_spec(block: Block, heading: Heading, base: ServerSpec, stage: Stage, confinement: Confinement) -> ServerSpec:
    """Raises Skip."""
    conf_text = layout.conf_text(block, base.nginx)
    files = layout.user_files(block)

    def furnish(prefix: Path) -> None:
        stage.serve_from(prefix)
        for file in files:
            file.write(prefix)

    named = [stage.root / name for name in block.environment.get("TEST_NGINX_LOAD_MODULES", "").split()]
    loaded = {module.name for module in base.modules}
    edits = list(base.edits)
    if not confinement.has_private_network:
        edits.append(_listen_on_loopback)
    return replace(
        base,
        confinement=confinement,
        modules=[*(module for module in named if module.name not in loaded), *base.modules],
        context=Context(block.environment, stage.root),
        conf_text=conf_text,
        port=block.port,
        furnish=furnish,
        prefix_parent=stage.server_root.parent,
        # Without the placeholder, the block's `Surroundings` find the port for it.
        backend=base.backend if BACKEND_PORT in conf_text else None,
        edits=edits,
        excerpts=_excerpts(block, heading),
        originals={stage.root: project_of(Path(os.path.abspath(heading.file)))},
    )


def gauges_meant_to_grow(spec: ServerSpec) -> list[str]:
    """--ignore would hold for all the blocks, so a block that asks nginx to keep its files is excused here."""
    return ["temp_files"] if _KEEPS_FILES.search(spec.conf_text or "") else []


def _excerpts(block: Block, heading: Heading) -> list[Excerpt]:
    """The block that gave the conf, and then the program above the blocks, which may add to each."""
    file = os.path.abspath(heading.file)
    if block.earlier_lines:
        heading = next(one for one in read_headings(file) if one.line == block.earlier_lines[0])
    program = read_up_to(Path(file), MAX_FILE_BYTES).partition(b"\n__DATA__")[0].decode(errors="replace")
    title = os.path.basename(file)
    return [Excerpt(file, heading.text, heading.line, f"{title} {heading.name}"), Excerpt(file, program, 1, title)]


def _listen_on_loopback(conf: Conf) -> None:
    for listen in conf.walk("listen"):
        if port := re.fullmatch(r"(?:\*:|0\.0\.0\.0:)?([0-9]+)", listen.first):
            listen.replace(f"{LOOPBACK}:{port[1]}", *listen.arguments[1:], why="only this machine can connect")


def workloads(block: Block, heading: Heading, prepare: Callable[[], None]) -> list[Workload]:
    """Its own requests, and then the last of them for the operations that make their own. Raises Skip.

    `prepare` is called before each round of its own requests.
    """
    own = exchanges(block)
    own[0] = own[0]._replace(prepare=prepare)
    statuses = {status for exchange in own for reply in exchange.replies for status in reply.statuses}
    if _MEANT_TO_FAIL.search(heading.text) or (_BAD_GATEWAY in statuses and statuses != ANY_STATUS):
        own = [exchange._replace(may_miss_upstream=True) for exchange in own]
    expected = frozenset(_CLOSED if status == NO_STATUS else status for status in statuses)
    port = own[0].stream_port
    endpoint = Endpoint(LOOPBACK, port, protocols=("stream",)) if port else None
    requests = [_as_request(exchange) for exchange in own if exchange.stream_port == port]
    last = requests[-1]
    asked = Base(last.host, last.headers, None if port else last.method, last.body or None)
    common: dict[str, Any] = {
        "name": heading.place,
        "expected": expected,
        "endpoint": endpoint,
        "expects_script_errors": expects_script_errors(block),
    }
    found: list[Workload] = [BlockWorkload(given=tuple(requests), exchanges=tuple(own), **common)]
    if _can_send(asked, last):
        found.append(PathWorkload(path=last.path, base=asked, is_guessed=True, **common))
    return found


def _as_request(exchange: Exchange) -> Request:
    if exchange.stream_port:
        return Request(body=exchange.data)
    if exchange.http2:
        return exchange.http2.without(*_ADDED_BY_CLIENTS)
    head, rest = split_head(exchange.data)
    return head.request.without(*_ADDED_BY_CLIENTS)._replace(body=rest[: head.content_length or 0], raw=exchange.data)


def _can_send(asked: Base, request: Request) -> bool:
    """A request that is malformed on purpose can go only as it is."""
    try:
        asked.for_path(request.path)
    except ValueError:
        return False
    return True
