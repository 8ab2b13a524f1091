"""Answers DNS queries, so that nginx's `resolver` finds every name on loopback."""

from __future__ import annotations

import re
import socket
import struct
from contextlib import suppress

# A standard query with one question: its id, and the question, which ends in its type and the class IN.
_QUERY = re.compile(rb"(..)[\x00\x01].\x00\x01\x00{4}..([^\x00]*\x00(..)\x00\x01)", re.DOTALL)
_TYPE_A = b"\x00\x01"
_ANSWERED = 0x8580
# A pointer to the question's name, type A, class IN, an hour to live, and the address.
_LOOPBACK_RECORD = struct.pack(">HHHIH4B", 0xC00C, 1, 1, 3600, 4, 127, 0, 0, 1)


def answer_datagram(sock: socket.socket) -> None:
    with suppress(OSError):
        data, sender = sock.recvfrom(512)
        if query := _QUERY.match(data):
            records = [_LOOPBACK_RECORD] if query[3] == _TYPE_A else []
            head = query[1] + struct.pack(">5H", _ANSWERED, 1, len(records), 0, 0)
            sock.sendto(b"".join([head, query[2], *records]), sender)
