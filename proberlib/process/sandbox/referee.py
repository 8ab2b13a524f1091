"""Allows or refuses the system calls at which the seccomp filter stops. It is a thread of the job's keeper.

A filter sees only numbers, so it cannot tell one path or address from another. The referee reads them from the caller's
memory while the caller waits. A second thread of the caller could change them just afterwards, so this guards against
accidents, and not against code that is written to escape.
"""

from __future__ import annotations

import errno
import fcntl
import os
import select
import struct

from proberlib.process.light import socket
from proberlib.process.sandbox.call import AT_FDCWD, StoppedCall, as_int
from proberlib.process.sandbox.plan import Plan, is_within
from proberlib.process.sandbox.refusals import WRITE_CALLS, Refusals
from proberlib.process.sandbox.segments import Segments
from proberlib.process.sandbox.system_calls import NUMBERS

SIGNAL_CALLS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
SOCKET_CALLS = ("connect", "sendto", "sendmsg", "sendmmsg")
SEGMENT_CALLS = ("shmget", "shmat", "shmctl")
_BY_PATH = (
    *("chmod", "chown", "lchown", "utime", "utimes", "truncate"),
    *("setxattr", "lsetxattr", "removexattr", "lremovexattr"),
)
_BY_DESCRIPTOR = ("fchmod", "fchown", "fsetxattr", "fremovexattr")
_BY_BOTH = (
    "fchmodat",
    "fchmodat2",
    "fchownat",
    "futimesat",
    "utimensat",
    "setxattrat",
    "removexattrat",
    "file_setattr",
)
FILE_CALLS = (*_BY_PATH, *_BY_DESCRIPTOR, *_BY_BOTH)

_NAMES = {number: name for name, number in NUMBERS.items()}
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_QUESTION = struct.Struct("QI4xi12x6Q")
_ANSWER = struct.Struct("QqiI")
_MMSGHDR_BYTES, _MOST_MESSAGES, _MAX_ADDRESS = 64, 1024, 128
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"


def serve(listener: int, plan: Plan) -> None:
    """Until no process of the job is left."""
    segments, refusals = Segments(), Refusals(plan)
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    while poller.poll()[0][1] & select.POLLIN:
        question = bytearray(_QUESTION.size)
        try:
            fcntl.ioctl(listener, _RECEIVE, question)
            identity, pid, number, *arguments = _QUESTION.unpack(question)
            call = StoppedCall(pid, _NAMES[number], arguments)
            if call.name in SEGMENT_CALLS:
                answer = _answer_about_segment(segments, call.name, arguments)
            elif call.name in WRITE_CALLS:
                refusals.look_at(call)
                answer = _answer(0)
            else:
                answer = _answer(_Ruling(plan, call).error())
            fcntl.ioctl(listener, _SEND, _ANSWER.pack(identity, *answer))
        except (FileNotFoundError, InterruptedError):
            # A signal took the caller out of its call.
            continue


def _answer(error: int) -> tuple[int, int, int]:
    """The result, the error and the flags, as the kernel wants them. With no error, the kernel makes the call."""
    if error:
        return 0, -error, 0
    return 0, 0, _CONTINUE


def _answer_about_segment(segments: Segments, name: str, arguments: list[int]) -> tuple[int, int, int]:
    if name == "shmget":
        try:
            return segments.get(as_int(arguments[0]), arguments[1], as_int(arguments[2])), 0, 0
        except OSError as error:
            return _answer(error.errno or errno.EINVAL)
    if as_int(arguments[0]) in segments.identities:
        return _answer(0)
    return _answer(errno.EINVAL)


class _Ruling:
    def __init__(self, plan: Plan, call: StoppedCall) -> None:
        self._plan = plan
        self._call = call
        self._name = call.name
        self._arguments = call.arguments

    def error(self) -> int:
        """The errno with which the call fails, or 0 if it may go on. A call that we cannot read is refused."""
        try:
            if self._name in SIGNAL_CALLS:
                if not self._may_signal():
                    return errno.EPERM
            elif self._name in SOCKET_CALLS:
                for address in self._addresses():
                    if error := self._error_for_address(address):
                        return error
            elif not is_within(self._file(), [*self._plan.own, *self._plan.opened]):
                return errno.EACCES
        except (OSError, ValueError, OverflowError, struct.error):
            return errno.EACCES
        return 0

    def _may_signal(self) -> bool:
        target = as_int(self._arguments[0])
        if target == 0 or (self._name == "kill" and as_int(self._arguments[1]) == 0):
            return True
        # A negative number names a process group, by the pid of its leader.
        pid = abs(target)
        while pid > 1:
            try:
                with open(f"/proc/{pid}/stat", "rb") as file:
                    pid = int(file.read().rpartition(b")")[2].split()[1])
            except (FileNotFoundError, ProcessLookupError):
                # If the target itself is gone, the kernel will say so.
                return pid == target
            if pid == os.getpid():
                return True
        return False

    def _addresses(self) -> list[bytes]:
        if self._name == "connect":
            places = [self._arguments[1:3]]
        elif self._name == "sendto":
            places = [self._arguments[4:6]]
        else:
            count = 1 if self._name == "sendmsg" else min(as_int(self._arguments[2]), _MOST_MESSAGES)
            headers = [self._call.read(self._arguments[1] + n * _MMSGHDR_BYTES, 12) for n in range(count)]
            places = [list(struct.unpack("QI", header)) for header in headers]
        return [self._call.read(start, min(as_int(size), _MAX_ADDRESS)) for start, size in places if start and size]

    def _error_for_address(self, address: bytes) -> int:
        (family,) = struct.unpack_from("H", address)
        if family == socket.AF_UNIX and address[2:3] != b"\0":
            path = self._call.resolved(AT_FDCWD, address[2:].partition(b"\0")[0])
            return 0 if is_within(path, self._plan.own) else errno.EACCES
        # All else, abstract unix sockets included, stays within a private network.
        if self._plan.addresses is None or family == socket.AF_NETLINK:
            return 0
        if family == socket.AF_UNSPEC and self._name == "connect":
            return 0
        hosts = {socket.AF_INET: address[4:8], socket.AF_INET6: address[8:24].removeprefix(_IPV4_IN_IPV6)}
        if (hosts.get(family), int.from_bytes(address[2:4], "big")) in self._plan.addresses:
            return 0
        # A private network would give the same answer.
        return errno.ECONNREFUSED

    def _file(self) -> bytes:
        first, second = self._arguments[:2]
        if self._name in _BY_PATH:
            return self._call.resolved(AT_FDCWD, self._call.text(first))
        if self._name in _BY_BOTH and second:
            return self._call.resolved(as_int(first), self._call.text(second))
        return self._call.resolved(as_int(first), b"")
