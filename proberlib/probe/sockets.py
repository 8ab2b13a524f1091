"""The kernel's table of TCP sockets, as one process sees it."""

from __future__ import annotations

import re
import select
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

from proberlib.probe import procfs
from proberlib.probe.checkpoints import checkpoint

_STATES = "- ESTABLISHED SYN_SENT SYN_RECV FIN_WAIT1 FIN_WAIT2 TIME_WAIT CLOSE CLOSE_WAIT LAST_ACK LISTEN CLOSING"


class TcpSocket(NamedTuple):
    port: int
    peer_host: str
    peer_port: int
    state: str
    unsent: int


def tcp_sockets(pid: int) -> dict[str, TcpSocket]:
    """By the target of their link in /proc/PID/fd. Sockets with no descriptor are left out."""
    states = dict(enumerate(_STATES.split()))
    table = {}
    for name, family in (("net/tcp", socket.AF_INET), ("net/tcp6", socket.AF_INET6)):
        try:
            lines = procfs.read(pid, name).decode().splitlines()[1:]
        except procfs.Gone:
            continue
        for line in lines:
            checkpoint()
            _, local, peer, state, queues, _, _, _, _, inode, *_ = line.split()
            if inode != "0":
                host, _, port = peer.partition(":")
                packed = b"".join(struct.pack("=I", int(host[i : i + 8], 16)) for i in range(0, len(host), 8))
                table[f"socket:[{inode}]"] = TcpSocket(
                    int(local.partition(":")[2], 16),
                    socket.inet_ntop(family, packed),
                    int(port, 16),
                    states.get(int(state, 16), state),
                    int(queues.partition(":")[0], 16),
                )
    return table


def held_by(pid: int) -> list[TcpSocket]:
    table = tcp_sockets(pid)
    return [table[target] for target in procfs.descriptor_targets(pid) if target in table]


def awaiting_room(pid: int) -> set[str]:
    """The link targets of the sockets for which the process has asked epoll when it can write again."""
    targets = set()
    for descriptor in procfs.descriptors(pid):
        with suppress(procfs.Gone):
            if procfs.descriptor_target(pid, descriptor) == "anon_inode:[eventpoll]":
                watched = re.findall(rb"events: *(\w+) .* ino:(\w+)", procfs.read(pid, f"fdinfo/{descriptor}"))
                targets |= {f"socket:[{int(ino, 16)}]" for events, ino in watched if int(events, 16) & select.EPOLLOUT}
    return targets
