"""The mock servers of `tcp_listen` and `udp_listen`. Where Test::Nginx's answer once, ours answer each client alike."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from pathlib import Path

from proberlib.suites.block import Block, Skip, Value, is_function
from proberlib.upstream.canned import Canned
from proberlib.upstream.listener import BACKLOG, LOOPBACK

Ask = Callable[[str, bytes], Value]
"""Has the program call the function in a section with a query."""

_USUAL_SILENCE = 0.1
_MAX_PORT = 65535


def tcp_behaviour(block: Block, ask: Ask) -> Canned:
    # As the `how` of shutdown(2): 0 ends the mock's reading, 1 its writing, and 2 both.
    shutdown = block.number("tcp_shutdown") if block.has("tcp_shutdown") else None
    query = block.value("tcp_query")
    query_bytes = int(block.number("tcp_query_len")) or (len(query) if isinstance(query, bytes) else 0)
    silence = 0.0
    if block.has("tcp_query_auto_timeout"):
        silence = block.number("tcp_query_auto_timeout") or _USUAL_SILENCE
    return Canned(
        _answer(block, "tcp_reply", ask),
        delay=block.number("tcp_reply_delay"),
        query_bytes=0 if shutdown in (0, 2) else max(1, query_bytes),
        query_silence=silence,
        greeting_delay=block.number("tcp_shutdown_delay"),
        half_closes=shutdown in (1, 2),
        stays_open=block.has("tcp_no_close"),
    )


def udp_behaviour(block: Block, ask: Ask) -> Canned:
    return Canned(_answer(block, "udp_reply", ask), delay=block.number("udp_reply_delay"))


def _answer(block: Block, section: str, ask: Ask) -> Callable[[bytes], list[bytes]]:
    written = block.value(section)

    def answer(query: bytes) -> list[bytes]:
        reply = ask(section, query) if is_function(written) else written
        pieces = reply if isinstance(reply, list) else [reply]
        return [piece for piece in pieces if isinstance(piece, bytes)]

    return answer


def address_of(block: Block, section: str, cwd: Path, own: Path) -> int | Path:
    """A port, or the path of a unix socket within the folder `own`."""
    target = os.fsdecode(block.text(section)).strip()
    if target.isascii() and target.isdecimal() and len(target) < 6 and 0 < int(target) <= _MAX_PORT:
        return int(target)
    if not target.endswith(".sock") or "\0" in target:
        raise Skip(f"its `{section}` is {target[:40]!r}, which is neither a port nor a path that ends in .sock")
    path = Path(os.path.realpath(cwd / target))
    if not path.is_relative_to(own.resolve()):
        raise Skip(f"its `{section}` would make {target}, outside of the project's copy")
    return path


def bound_to(address: int | Path, kind: socket.SocketKind) -> socket.socket:
    """Raises Skip."""
    sock = socket.socket(socket.AF_UNIX if isinstance(address, Path) else socket.AF_INET, kind)
    try:
        if isinstance(address, Path):
            address.unlink(missing_ok=True)
            sock.bind(str(address))
            # The workers may run as another user. The folder around it is private.
            address.chmod(0o666)
        else:
            # With UDP, this would let us share the port of another program.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == socket.SOCK_STREAM)
            sock.bind((LOOPBACK, address))
        if kind == socket.SOCK_STREAM:
            sock.listen(BACKLOG)
    except OSError as error:
        sock.close()
        name = address.name if isinstance(address, Path) else f"port {address}"
        raise Skip(f"its mock server cannot listen on {name}: {error.strerror or error}") from None
    return sock
