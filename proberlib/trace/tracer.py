"""Holds a server under ptrace, on a thread of its own, and tells watchers what its processes do."""

from __future__ import annotations

import errno
import os
import signal
import threading
from collections.abc import Sequence
from contextlib import closing, suppress

from proberlib.probe import procfs
from proberlib.probe.memory import Unreadable
from proberlib.trace import ptrace
from proberlib.trace.breakpoints import Breakpoints
from proberlib.trace.ptrace import Action, Event
from proberlib.trace.stack import Untraceable
from proberlib.trace.tracee import Thread, Tracee, Watcher

# Wakes the tracer's thread from its wait. nginx neither blocks nor handles this signal, and by default it is ignored.
DOORBELL = signal.SIGURG
# The kernel puts this in rax while a system call has yet to run.
_NOT_YET_RUN = -errno.ENOSYS % 2**64
_GONE = (ProcessLookupError, FileNotFoundError, procfs.Gone)


class Tracer:
    """Traces from `__enter__` to `__exit__`, which leaves every process as it was.

    The master is always held, to see it fork. If this program dies meanwhile, the kernel kills the server.
    """

    def __init__(
        self, master: int, workers: Sequence[int], watchers: Sequence[Watcher], *, watch_master: bool = False
    ) -> None:
        """With no `workers`, the master's new children are let go. Without a master process, name it as a worker."""
        self.lock = threading.Lock()
        """Held while a watcher runs."""
        self._master, self._workers, self._watchers = master, workers, watchers
        self._watch_master = watch_master
        self._processes: dict[int, Tracee] = {}
        self._threads: dict[int, Thread] = {}
        self._borrowers: set[int] = set()
        """Children of vfork, which run in their parent's memory, breakpoints and all, until they exec."""
        self._early: dict[int, int] = {}
        """The first stop of a child may be reported before its parent's fork is."""
        self._held: dict[int, int] | None = None
        """While all threads are being stopped: those that are, with the signal that each is owed."""
        self._attached, self._leaving = threading.Event(), False
        self._failure: BaseException | None = None
        self._runner = threading.Thread(target=self._run, name="proberlib-tracer", daemon=True)

    def __enter__(self) -> Tracer:
        ptrace.check_process(self._master)
        self._runner.start()
        try:
            self._attached.wait()
        except BaseException:
            self.__exit__()
            raise
        if self._failure:
            self.__exit__()
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self._leaving = True
            for pid in self._processes:
                with suppress(ProcessLookupError):
                    os.kill(pid, DOORBELL)
        self._runner.join()
        if self._failure:
            raise self._failure

    def is_at_rest(self) -> bool:
        """Whether every process waits for events."""
        with suppress(procfs.Gone):
            return all(procfs.rest_mark(pid) is not None for pid in list(self._processes))
        return False

    def _run(self) -> None:
        try:
            try:
                with self.lock:
                    self._attach()
                self._attached.set()
                while self._threads and not self._leaving:
                    stop = ptrace.wait()
                    with self.lock:
                        self._handle(*stop)
            finally:
                with self.lock:
                    self._detach()
        except BaseException as error:
            self._failure = self._failure or error
        finally:
            self._attached.set()

    def _attach(self) -> None:
        for pid in dict.fromkeys([self._master, *self._workers]):
            with suppress(*_GONE):
                self._seize(pid)
        if self._master not in self._processes:
            raise Untraceable("nginx is no longer running")
        self._stop_all()
        for process in self._processes.values():
            with suppress(*_GONE):
                self._introduce(process)
        held, self._held = self._held or {}, None
        for tid, signum in held.items():
            with suppress(ProcessLookupError):
                self._resume(self._threads[tid], signum)

    def _seize(self, pid: int) -> None:
        ptrace.seize(pid)
        try:
            process = Tracee(pid, is_master=pid == self._master and pid not in self._workers)
        except BaseException:
            ptrace.call(Action.INTERRUPT, pid)
            status = ptrace.wait(pid)[1]
            ptrace.call(Action.DETACH, pid, 0 if status >> 16 else os.WSTOPSIG(status))
            raise
        self._processes[pid], self._threads[pid] = process, Thread(pid, process)
        for tid in {*map(int, os.listdir(f"/proc/{pid}/task"))} - {pid}:
            # A thread that was started since its process was seized is ours already, and will be announced.
            with suppress(ProcessLookupError, Untraceable):
                ptrace.seize(tid)
                self._threads[tid] = Thread(tid, process)

    def _introduce(self, process: Tracee) -> None:
        for watcher in self._watchers if self._watch_master or not process.is_master else ():
            watcher.attach(process)

    def _stop_all(self) -> None:
        self._held = self._held or {}
        for tid in self._threads.keys() - self._held.keys():
            with suppress(ProcessLookupError):
                ptrace.call(Action.INTERRUPT, tid)
        while self._threads.keys() - self._held.keys():
            self._handle(*ptrace.wait())

    def _detach(self) -> None:
        self._watchers = ()
        for process in self._processes.values():
            process.hooks.clear()
        self._stop_all()
        for process in self._processes.values():
            with suppress(OSError):
                for address in process.breakpoints.originals:
                    process.breakpoints.disarm(address)
        for tid, signum in (self._held or {}).items():
            with suppress(OSError):
                self._release(self._threads[tid], signum)
        while self._processes:
            self._processes.popitem()[1].close()

    def _release(self, thread: Thread, signum: int) -> None:
        registers, breakpoints = thread.load(), thread.process.breakpoints
        while registers.rip == breakpoints.return_trap:
            thread.complete_return()
            thread.store()
        thread.undo_diversions(breakpoints)
        ptrace.call(Action.DETACH, thread.tid, signum)

    def _handle(self, tid: int, status: int) -> None:
        if (thread := self._threads.get(tid)) is None:
            self._early[tid] = status
        elif not os.WIFSTOPPED(status):
            self._forget(thread)
        else:
            try:
                self._handle_stop(thread, os.WSTOPSIG(status), status >> 16)
            except _GONE:
                # It was killed while stopped, and its death is yet to be reported.
                pass
            except BaseException as error:
                # A thread that is left stopped would hang the server, and us with it.
                self._failure, self._leaving = self._failure or error, True
                with suppress(ProcessLookupError):
                    self._resume(thread)

    def _handle_stop(self, thread: Thread, signum: int, event: int) -> None:
        if event:
            self._handle_event(thread, signum, event)
        elif signum == ptrace.SYSTEM_CALL_STOP:
            entering = thread.load().rax == _NOT_YET_RUN
            for watcher in self._watchers:
                with suppress(Unreadable):
                    (watcher.entering_system_call if entering else watcher.left_system_call)(thread)
            self._resume(thread)
        elif thread.load().rip - 1 in thread.process.breakpoints.originals and signum == signal.SIGTRAP:
            self._handle_breakpoint(thread)
        else:
            self._handle_signal(thread, signum)

    def _handle_signal(self, thread: Thread, signum: int) -> None:
        for address, copy in thread.process.breakpoints.copies.items():
            if thread.registers.rip == copy:
                # Only for the watchers: a stack cannot be unwound from the copy of an instruction.
                thread.registers.rip = address
        for watcher in self._watchers:
            signum = watcher.signalled(thread, signum)
        self._resume(thread, 0 if signum == DOORBELL else signum)

    def _handle_breakpoint(self, thread: Thread) -> None:
        registers, breakpoints = thread.registers, thread.process.breakpoints
        address = registers.rip = registers.rip - 1
        try:
            if address == breakpoints.return_trap:
                thread.complete_return()
            for hook in thread.process.hooks.get(address, ()):
                with suppress(Unreadable):
                    if on_return := hook(thread):
                        thread.divert_return(on_return)
                # A call that was made to fail never happens, so it concerns no later hook.
                if registers.rip != address:
                    break
        finally:
            if registers.rip == address:
                registers.rip = breakpoints.copies.get(address, address)
            thread.store()
        if registers.rip == address != breakpoints.return_trap:
            self._step_over(thread, address)
        else:
            self._resume(thread)

    def _step_over(self, thread: Thread, address: int) -> None:
        """For the rare instruction that has no copy. Another thread may pass unseen while the trap is away."""
        thread.process.breakpoints.disarm(address)
        ptrace.call(Action.STEP, thread.tid)
        status = ptrace.wait(thread.tid)[1]
        with suppress(OSError):
            thread.process.breakpoints.arm(address)
        if status >> 8 == signal.SIGTRAP:
            self._resume(thread)
        else:
            self._handle(thread.tid, status)

    def _handle_event(self, thread: Thread, signum: int, event: int) -> None:
        if event in (Event.FORK, Event.VFORK, Event.CLONE):
            self._adopt(thread, ptrace.event_message(thread.tid), event)
        elif event == Event.EXEC:
            ptrace.call(Action.DETACH, thread.tid)
            self._forget(thread)
            return
        elif event == Event.EXIT:
            thread.load()
            for watcher in self._watchers if thread.tid not in self._borrowers else ():
                watcher.exiting(thread, ptrace.event_message(thread.tid))
        elif signum != signal.SIGTRAP and self._held is None:
            # It was stopped by job control, and must stay so until SIGCONT.
            ptrace.call(Action.LISTEN, thread.tid)
            return
        elif self._held is not None and int(ptrace.status_field(thread.tid, "SigPnd"), 16) >> (signal.SIGTRAP - 1) & 1:
            # It hit a breakpoint just as it was interrupted. That signal would kill it once we have left.
            ptrace.call(Action.CONTINUE, thread.tid)
            return
        self._resume(thread)

    def _adopt(self, parent: Thread, tid: int, event: int) -> None:
        parent.load()
        for watcher in self._watchers:
            watcher.spawned(parent, tid, is_thread=event == Event.CLONE)
        status = self._early.pop(tid) if tid in self._early else ptrace.wait(tid)[1]
        if not os.WIFSTOPPED(status):
            return
        with suppress(*_GONE):
            if event == Event.FORK:
                self._adopt_process(parent, tid)
                return
            if event == Event.VFORK:
                self._borrowers.add(tid)
            self._threads[tid] = Thread(tid, parent.process)
            self._resume(self._threads[tid])

    def _adopt_process(self, parent: Thread, pid: int) -> None:
        """A forked child has a copy of every breakpoint, and would die at the first that it reached alone."""
        with closing(Breakpoints(pid, parent.process.objects)) as inherited:
            for address, original in parent.process.breakpoints.originals.items():
                inherited.write(address, original)
            parent.undo_diversions(inherited)
        if not (parent.process.is_master and self._workers and self._watchers):
            ptrace.call(Action.DETACH, pid)
            return
        process = self._processes[pid] = Tracee(pid, is_master=False)
        self._threads[pid] = Thread(pid, process)
        if self._held is None:
            self._introduce(process)
        self._resume(self._threads[pid])

    def _resume(self, thread: Thread, signum: int = 0) -> None:
        # The parent of a vfork cannot stop until its child has gone on to exec.
        if self._held is not None and thread.tid not in self._borrowers:
            self._held[thread.tid] = signum
        elif thread.process.stops_at_system_calls and thread.tid not in self._borrowers:
            ptrace.call(Action.CONTINUE_TO_SYSTEM_CALL, thread.tid, signum)
        else:
            ptrace.call(Action.CONTINUE, thread.tid, signum)

    def _forget(self, thread: Thread) -> None:
        del self._threads[thread.tid]
        self._borrowers.discard(thread.tid)
        (self._held or {}).pop(thread.tid, None)
        if process := self._processes.pop(thread.tid, None):
            for watcher in self._watchers:
                watcher.ended(process)
            process.close()
