"""Where the things that are counted are taken and given back: descriptors, files, timers and offspring."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
from collections.abc import Iterator

from proberlib.trace.ledger import Ledger, Taking
from proberlib.trace.tracee import Thread, Tracee

DESCRIPTOR = "descriptor"
_RETURN_A_DESCRIPTOR = frozenset(
    (
        *("open", "openat", "openat2", "creat", "open_by_handle_at", "memfd_create", "memfd_secret", "mq_open"),
        *("socket", "accept", "accept4", "dup", "dup2", "dup3", "epoll_create", "epoll_create1", "eventfd", "eventfd2"),
        *("inotify_init", "inotify_init1", "fanotify_init", "signalfd", "signalfd4", "timerfd_create", "userfaultfd"),
        *("perf_event_open", "io_uring_setup", "pidfd_open", "pidfd_getfd"),
    )
)


class Descriptors(Ledger):
    """Descriptors are caught at system calls, since no library can go around those."""

    gauges = ("fds",)

    def attach(self, process: Tracee) -> None:
        process.stops_at_system_calls = True

    def left_system_call(self, thread: Thread) -> None:
        for number in _new_descriptors(thread):
            self.enter(self.taking(thread, DESCRIPTOR, number, {"fds": 1}))

    def is_still_held(self, taking: Taking) -> bool:
        target = taking.process.descriptor_target(taking.handle)
        if target.startswith("/"):
            taking.detail = target
        elif target:
            taking.detail = target.removeprefix("anon_inode:").split(":")[0].strip("[]")
        return bool(target)


def _new_descriptors(thread: Thread) -> Iterator[int]:
    name = thread.registers.successful_system_call()
    argument = thread.registers.system_call_argument
    memory = thread.process.memory
    if name in _RETURN_A_DESCRIPTOR or (name == "fcntl" and argument(1) in (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC)):
        yield thread.registers.result
    elif name in ("pipe", "pipe2", "socketpair"):
        yield from struct.unpack("2i", memory.read(argument(3 if name == "socketpair" else 0), 8))
    elif name == "recvmsg":
        *_, address, length = memory.words(argument(1), 6)
        control = memory.read(address, length) if length else b""
        while len(control) >= 16:
            size, level, kind = struct.unpack_from("Qii", control)
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                yield from memoryview(control[16:size]).cast("i")
            control = control[max(16, size + -size % 8) :]


class Files(Ledger):
    """The files that a process made and has not removed, whether or not they are still open."""

    gauges = ("temp_files",)

    def __init__(self) -> None:
        super().__init__()
        self._paths: list[str] = []

    def attach(self, process: Tracee) -> None:
        process.stops_at_system_calls = True

    def left_system_call(self, thread: Thread) -> None:
        registers = thread.registers
        argument = registers.system_call_argument
        flags = {"open": argument(1), "openat": argument(2), "creat": os.O_CREAT}
        is_created = flags.get(registers.successful_system_call() or "", 0) & os.O_CREAT
        if is_created and (path := thread.process.descriptor_target(registers.result)):
            self.enter(self.taking(thread, "file", len(self._paths), {"temp_files": 1}), key=path)
            self._paths.append(path)

    def is_still_held(self, taking: Taking) -> bool:
        path = self._paths[taking.handle]
        taking.detail = f"in {os.path.basename(os.path.dirname(path))}"
        return os.path.exists(path)


class PendingTimers(Ledger):
    gauges = ("timers",)

    def attach(self, process: Tracee) -> None:
        tree = process.objects.nginx.addresses("ngx_event_timer_rbtree")["ngx_event_timer_rbtree"]

        def insert(thread: Thread) -> None:
            if thread.registers.argument(0) == tree:
                self.enter(self.taking(thread, "timer", thread.registers.argument(1), {"timers": 1}))

        def delete(thread: Thread) -> None:
            self.give_back(thread, thread.registers.argument(1))

        process.hook_nginx({"ngx_rbtree_insert": insert, "ngx_rbtree_delete": delete})


class Offspring(Ledger):
    """A child counts until it is reaped."""

    gauges = ("threads", "child_processes")

    def spawned(self, thread: Thread, child: int, *, is_thread: bool) -> None:
        resource, gauge = ("thread", "threads") if is_thread else ("child process", "child_processes")
        self.enter(self.taking(thread, resource, child, {gauge: 1}))

    def is_still_held(self, taking: Taking) -> bool:
        return os.path.exists(f"/proc/{taking.handle}")
