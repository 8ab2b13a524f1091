"""The x86-64 system calls that the tracer knows by name."""

from __future__ import annotations

from proberlib.trace.tracee import Thread

_NUMBERS = """
    read:0 write:1 open:2 stat:4 fstat:5 lstat:6 mmap:9 munmap:11 ioctl:16 pread:17 pwrite:18 readv:19 writev:20 pipe:22
    mremap:25 shmat:30 dup:32 dup2:33 sendfile:40 socket:41 connect:42 accept:43 sendto:44 recvfrom:45 sendmsg:46
    recvmsg:47 bind:49 listen:50 socketpair:53 fcntl:72 rename:82 mkdir:83 creat:85 epoll_create:213 getdents64:217
    mq_open:240 inotify_init:253 openat:257 mkdirat:258 fstatat:262 signalfd:282 timerfd_create:283 eventfd:284
    accept4:288 signalfd4:289 eventfd2:290 epoll_create1:291 dup3:292 pipe2:293 inotify_init1:294 preadv:295 pwritev:296
    perf_event_open:298 fanotify_init:300 open_by_handle_at:304 memfd_create:319 userfaultfd:323 statx:332
    io_uring_setup:425 pidfd_open:434 openat2:437 pidfd_getfd:438 memfd_secret:447
"""
NAMES = {int(number): name for name, _, number in (pair.partition(":") for pair in _NUMBERS.split())}
# A result from here up is an errno, negated.
_FIRST_ERROR = 2**64 - 4095


def name(thread: Thread) -> str | None:
    return NAMES.get(thread.registers.orig_rax)


def succeeded(thread: Thread) -> str | None:
    """The name of the call that the thread has just left, unless that failed."""
    return name(thread) if thread.registers.rax < _FIRST_ERROR else None
