"""Calls that make the event loop wait, and with it every client of that worker.

A call is judged by its arguments as it enters the C library, and never by how long it takes: a name that resolves in
a microsecond here can take seconds in production. Only the innermost functions are hooked, so that `sleep`, `usleep`
and a library's own wrapper all come to one hook.
"""

from __future__ import annotations

import ctypes
import os
import re
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile

from proberlib.hunting.detectors.detector import Detector, Offence
from proberlib.probe import procfs
from proberlib.trace.frames import function_of
from proberlib.trace.tracee import Thread, Tracee
from proberlib.trace.unwind import Place
from proberlib.verdict.findings import Incident

SLEEPS = "sleeps"
RESOLVES = "looks up a name"
WAITS_ON_SOCKET = "waits on a socket"
WAITS_ON_DESCRIPTOR = "waits on a descriptor"
WAITS_FOR_CHILD = "waits for a child process"

_LONGEST_NAME = 256
_MOST_DESCRIPTORS = 1024
_WAITING_PROTOCOLS = ("TCP", "MPTCP", "SCTP")
# These wait for the child of a `popen`, which has been reported already.
_END_A_POPEN = ("pclose", "fclose")


class BlockingCalls(Detector):
    kind = "blocking"
    incident = Incident.BLOCKING_CALL

    def __init__(self, *, has_built_in_modules: bool) -> None:
        super().__init__(has_built_in_modules=has_built_in_modules)
        self._offences: list[Offence] = []
        self._reported_sockets: set[str] = set()

    def offences(self) -> Sequence[Offence]:
        return self._offences

    def attach(self, process: Tracee) -> None:
        for library in [one for one in process.objects.by_path.values() if one.is_c_library]:
            for name, address in library.addresses(*_JUDGES).items():
                process.hook(address, partial(self._calling, name))

    def _calling(self, name: str, thread: Thread) -> None:
        if not (effect := _JUDGES[name](thread)) or not (places := self.stack_of_module(thread)):
            return
        called = _outermost_in_library(places) or name
        if called in _END_A_POPEN:
            return
        if name in _ON_ONE_SOCKET:
            # A socket that was left blocking is one mistake, however many calls then wait on it.
            target = thread.process.descriptor_target(_integer(thread, 0))
            if target in self._reported_sockets:
                return
            self._reported_sockets.add(target)
        self._offences.append(Offence(places, f"{called}() {effect} in the event loop", self.during))


def _outermost_in_library(places: Sequence[Place]) -> str | None:
    """The function of the C library that the code called, by the name that its author wrote."""
    inside = list(takewhile(lambda place: place.object.is_c_library, places))
    name = function_of(inside[-1]) if inside else None
    return name and re.sub(r"^_+(IO_|libc_|GI_+)?|_chk$", "", name)


def _integer(thread: Thread, index: int) -> int:
    return ctypes.c_int(thread.registers.argument(index)).value


def _is_no_time(thread: Thread, index: int) -> bool:
    """Whether that argument points at a `timespec` or a `timeval` of zero. NULL means for ever."""
    address = thread.registers.argument(index)
    return bool(address) and not any(thread.process.memory.words(address, 2))


def _sleep(thread: Thread, time_index: int) -> str | None:
    return None if _is_no_time(thread, time_index) else SLEEPS


def _wait(thread: Thread, options_index: int) -> str | None:
    return None if _integer(thread, options_index) & os.WNOHANG else WAITS_FOR_CHILD


def is_numeric(host: bytes) -> bool:
    """Whether the C library takes it for an address, and so asks nobody."""
    try:
        socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        return False
    return True


def _look_up(thread: Thread) -> str | None:
    host = thread.registers.argument(0)
    if not host or is_numeric(thread.process.memory.string(host, _LONGEST_NAME)):
        return None
    return RESOLVES


def _getaddrinfo(thread: Thread) -> str | None:
    hints = thread.registers.argument(2)
    if hints and thread.process.memory.integer(hints) & socket.AI_NUMERICHOST:
        return None
    return _look_up(thread)


def _blocking_protocol(thread: Thread) -> str:
    """The protocol of the first argument, such as "TCP". Empty unless that is a socket in blocking mode."""
    pid, descriptor = thread.process.pid, _integer(thread, 0)
    with suppress(OSError, procfs.Gone):
        flags = procfs.read(pid, f"fdinfo/{descriptor}").partition(b"flags:")[2].split()[0]
        if not int(flags, 8) & os.O_NONBLOCK:
            return _protocol(pid, descriptor)
    return ""


def _protocol(pid: int, descriptor: int) -> str:
    """Empty for what is no socket. So it is for netlink, over which the kernel itself answers at once."""
    with suppress(OSError):
        name = os.getxattr(f"/proc/{pid}/fd/{descriptor}", "system.sockprotoname").rstrip(b"\0").decode()
        if name != "NETLINK":
            return name
    return ""


def _connect(thread: Thread) -> str | None:
    """To connect a datagram socket sends nothing, and on a Unix socket it is the reply that is waited for."""
    return WAITS_ON_SOCKET if _blocking_protocol(thread).startswith(_WAITING_PROTOCOLS) else None


def _receive(thread: Thread, flags_index: int | None = None) -> str | None:
    if flags_index is not None and _integer(thread, flags_index) & socket.MSG_DONTWAIT:
        return None
    if not _blocking_protocol(thread) or _is_awaited_by_the_loop(thread.process, _integer(thread, 0)):
        return None
    return WAITS_ON_SOCKET


def _is_awaited_by_the_loop(process: Tracee, descriptor: int) -> bool:
    """Such a socket is read when it is ready, so its mode does not matter."""
    for poller in procfs.descriptors(process.pid):
        is_epoll = process.descriptor_target(poller) == "anon_inode:[eventpoll]"
        if is_epoll and re.search(rb"^tfd: +%d " % descriptor, procfs.read(process.pid, f"fdinfo/{poller}"), re.M):
            return True
    return False


def _wait_on(thread: Thread, descriptors: Sequence[int]) -> str | None:
    if not descriptors:
        return SLEEPS
    process = thread.process
    if any(_protocol(process.pid, descriptor) for descriptor in descriptors):
        return WAITS_ON_SOCKET
    # A file or a device is always ready, as OpenSSL finds /dev/random to be.
    if any(process.descriptor_target(descriptor).startswith(("pipe:", "anon_inode:")) for descriptor in descriptors):
        return WAITS_ON_DESCRIPTOR
    return None


def _polled(thread: Thread) -> list[int]:
    """Each `pollfd` is one word that begins with its descriptor. A negative one is passed over."""
    count = min(thread.registers.argument(1), _MOST_DESCRIPTORS)
    entries = thread.process.memory.words(thread.registers.argument(0), count) if count else ()
    return [descriptor for entry in entries if (descriptor := ctypes.c_int(entry).value) >= 0]


def _poll(thread: Thread) -> str | None:
    return _wait_on(thread, _polled(thread)) if _integer(thread, 2) else None


def _ppoll(thread: Thread) -> str | None:
    return None if _is_no_time(thread, 2) else _wait_on(thread, _polled(thread))


def _select(thread: Thread) -> str | None:
    if _is_no_time(thread, 4):
        return None
    count, chosen = min(_integer(thread, 0), _MOST_DESCRIPTORS), 0
    for index in (1, 2, 3):
        if count > 0 and (bits := thread.registers.argument(index)):
            chosen |= int.from_bytes(thread.process.memory.read(bits, (count + 7) // 8), "little")
    return _wait_on(thread, [descriptor for descriptor in range(count) if chosen >> descriptor & 1])


Judge = Callable[[Thread], str | None]
"""Given a thread that enters the function, what this call would do. None if it would not wait."""

_ON_ONE_SOCKET: dict[str, Judge] = {
    "connect": _connect,
    **dict.fromkeys(("read", "readv", "accept", "accept4"), _receive),
    **dict.fromkeys(("recv", "recvfrom"), partial(_receive, flags_index=3)),
    "recvmsg": partial(_receive, flags_index=2),
}
_JUDGES: dict[str, Judge] = {
    "nanosleep": partial(_sleep, time_index=0),
    "clock_nanosleep": partial(_sleep, time_index=2),
    "getaddrinfo": _getaddrinfo,
    **dict.fromkeys(("gethostbyname", "gethostbyname2", "gethostbyname_r", "gethostbyname2_r"), _look_up),
    **dict.fromkeys(("gethostbyaddr", "gethostbyaddr_r"), lambda _: RESOLVES),
    **dict.fromkeys(("system", "popen", "wait"), lambda _: WAITS_FOR_CHILD),
    **dict.fromkeys(("waitpid", "wait4"), partial(_wait, options_index=2)),
    "waitid": partial(_wait, options_index=3),
    "poll": _poll,
    "ppoll": _ppoll,
    **dict.fromkeys(("select", "pselect"), _select),
    **_ON_ONE_SOCKET,
}
