"""Puts the mechanisms together, on both sides of the keeper's fork."""

from __future__ import annotations

import _thread
import struct

from proberlib.process.channel import Channel
from proberlib.process.light import socket
from proberlib.process.sandbox import landlock, mounts, referee, seccomp
from proberlib.process.sandbox.libc import call, keep_capabilities
from proberlib.process.sandbox.plan import Plan

_NO_NEW_PRIVILEGES = 38
# What a master that runs as root needs: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, NET_BIND_SERVICE,
# NET_RAW, IPC_LOCK, SYS_NICE and SYS_RESOURCE.
_OF_A_MASTER = sum(1 << bit for bit in (0, 1, 3, 4, 5, 6, 7, 10, 13, 14, 23, 24))


class Box:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._keepers_end, self._commands_end = Channel.pair()

    def enter(self) -> None:
        """In the child. It cannot be undone."""
        plan = self._plan
        layered = mounts.restrict(plan) if plan.uses_mounts else []
        forbid_new_privileges()
        if plan.landlock_abi:
            landlock.restrict(plan, layered)
        keep_capabilities(_OF_A_MASTER)
        if seccomp.refereed_calls(plan):
            self._install_with_referee()
        elif plan.uses_seccomp:
            seccomp.install(seccomp.rules_for(plan), with_listener=False)

    def _install_with_referee(self) -> None:
        """The filter may stop at the very call that sends its descriptor, so a thread without the filter sends it."""
        installed, sent = _thread.allocate_lock(), _thread.allocate_lock()

        def send() -> None:
            try:
                installed.acquire()
                self._commands_end.sendmsg([b"!"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))])
            finally:
                sent.release()

        installed.acquire()
        sent.acquire()
        _thread.start_new_thread(send, ())
        listener = seccomp.install(seccomp.rules_for(self._plan), with_listener=True)
        installed.release()
        sent.acquire()

    def start_referee(self) -> None:
        """In the keeper, once the command runs."""
        self._commands_end.close()
        _, listeners = self._keepers_end.receive_request()
        self._keepers_end.socket.close()
        if listeners:
            _thread.start_new_thread(referee.serve, (listeners[0], self._plan))


def forbid_new_privileges() -> None:
    """Landlock and seccomp demand this. It also keeps an exec from giving root its capabilities back."""
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
