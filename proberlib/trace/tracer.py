"""Holds a server under ptrace, and tells watchers what its processes do.

The tracer seizes the master and the workers from a thread of its own, because ptrace takes commands only from the
thread that attached. That thread waits for a traced thread to stop, tells each `Watcher`, and resumes it. A watcher can
ask for every system call, and can hook a function.

To hook a function, we replace its first instruction with a trap. A thread that stops there runs the hooks, and then
goes on in a copy of that instruction, which lies in the spare bytes after the object's code. So the trap stays in
place for the other threads. If a hook wants the function's result, we also replace the return address on the stack
with that of a second trap. This is called a diversion.

A watcher can also lay tripwires. Such a trap is taken away when it is hit, and the thread goes on where it was.

Most watchers are ledgers. A ledger notes each resource that is taken, with a copy of the stack, and drops the note when
the resource is given back. `growth` finds the origins whose notes pile up, and `unwind` and `frames` turn their
stacks into names and lines. `halts` notes crashes and hangs, and `faults` makes a chosen call fail.

A process that reaches a trap with no tracer dies. So a forked child has its traps and diversions removed before it
runs, and on leaving we stop every thread, restore all code and return addresses, and only then detach. If this program
dies while it is attached, the kernel kills the server.

A process can have only one tracer. So a `Resident`, which holds a server for all its life, steps aside for any other,
and that one serves the resident's watcher meanwhile.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import ClassVar

from proberlib.probe import procfs, symbols
from proberlib.probe.memory import Unreadable
from proberlib.trace import ptrace
from proberlib.trace.breakpoints import Breakpoints
from proberlib.trace.ptrace import Action, Event
from proberlib.trace.stack import Untraceable
from proberlib.trace.tracee import Thread, Tracee, Watcher

# Wakes the tracer's thread from its wait. nginx neither blocks nor handles this signal, and by default it is ignored.
DOORBELL = signal.SIGURG
_GONE = (ProcessLookupError, FileNotFoundError, procfs.Gone)


class Tracer:
    """Traces from `__enter__` to `__exit__`. The master is always held, so that we see it fork."""

    def __init__(
        self,
        master: int,
        workers: Sequence[int],
        watchers: Sequence[Watcher],
        *,
        watch_master: bool = False,
        is_resident: bool = False,
    ) -> None:
        """With no `workers`, the master's new children are let go. Without a master process, name it as a worker."""
        self.lock = threading.Lock()
        """Held while a watcher runs."""
        self._master = master
        self._workers = workers
        self._watchers = watchers
        self._watch_master = watch_master
        self._is_resident = is_resident
        self._displaced: Resident | None = None
        self._processes: dict[int, Tracee] = {}
        self._threads: dict[int, Thread] = {}
        self._borrowers: set[int] = set()
        """Children of vfork, which run in their parent's memory, breakpoints and all, until they exec."""
        self._early: dict[int, int] = {}
        """The first stop of a child may be reported before its parent's fork is."""
        self._held: dict[int, int] | None = None
        """While all threads are being stopped: those that are, with the signal that each is owed."""
        self._attached = threading.Event()
        self._leaving = False
        self._failure: BaseException | None = None
        self._runner = threading.Thread(target=self._run, name="proberlib-tracer", daemon=True)

    def __enter__(self) -> Tracer:
        ptrace.check_process(self._master)
        if not self._is_resident:
            self._displaced = Resident.step_aside(self._master)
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
        if self._displaced:
            self._displaced.come_back(self._master)
        if self._failure:
            raise self._failure

    def is_at_rest(self) -> bool:
        """Whether every process waits for events."""
        with suppress(procfs.Gone):
            return procfs.are_at_rest(list(self._processes))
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
        held = self._held or {}
        self._held = None
        for tid, signum in held.items():
            with suppress(ProcessLookupError):
                self._resume(self._threads[tid], signum)

    def _seize(self, pid: int) -> None:
        ptrace.seize(pid)
        try:
            process = Tracee(pid, is_master=pid == self._master and pid not in self._workers)
        except BaseException:
            # Only a stopped process can be detached. If it stopped for a signal, it must still get that signal.
            ptrace.call(Action.INTERRUPT, pid)
            status = ptrace.wait(pid)[1]
            is_event = status >> 16
            ptrace.call(Action.DETACH, pid, 0 if is_event else os.WSTOPSIG(status))
            raise
        self._processes[pid] = process
        self._threads[pid] = Thread(pid, process)
        for tid in {*map(int, os.listdir(f"/proc/{pid}/task"))} - {pid}:
            # A thread that was started since its process was seized is ours already, and will be announced.
            with suppress(ProcessLookupError, Untraceable):
                ptrace.seize(tid)
                self._threads[tid] = Thread(tid, process)

    def _introduce(self, process: Tracee) -> None:
        if self._watch_master or not process.is_master:
            for watcher in self._watchers:
                watcher.attach(process)
        if self._displaced and self._watchers:
            self._displaced.watcher.attach(process)

    def _with_the_displaced(self) -> Sequence[Watcher]:
        return [*self._watchers, self._displaced.watcher] if self._displaced else self._watchers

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
                process.breakpoints.remove_all_of(process.breakpoints)
        for tid, signum in (self._held or {}).items():
            with suppress(OSError):
                self._release(self._threads[tid], signum)
        while self._processes:
            self._processes.popitem()[1].close()

    def _release(self, thread: Thread, signum: int) -> None:
        breakpoints = thread.process.breakpoints
        while thread.load().pc == breakpoints.return_trap:
            thread.complete_return()
            thread.store()
        thread.undo_diversions(breakpoints)
        ptrace.call(Action.DETACH, thread.tid, signum)

    def _handle(self, tid: int, status: int) -> None:
        procfs.stopped_under_tracer.discard(tid)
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
                self._failure = self._failure or error
                self._leaving = True
                with suppress(ProcessLookupError):
                    self._resume(thread)

    def _handle_stop(self, thread: Thread, signum: int, event: int) -> None:
        if event:
            self._handle_event(thread, signum, event)
        elif signum == ptrace.SYSTEM_CALL_STOP:
            is_entering = thread.load().is_entering_system_call()
            for watcher in self._watchers:
                with suppress(Unreadable):
                    if is_entering:
                        watcher.entering_system_call(thread)
                    else:
                        watcher.left_system_call(thread)
            self._resume(thread)
        elif signum == signal.SIGTRAP:
            self._handle_trap(thread)
        else:
            thread.load()
            self._handle_signal(thread, signum)

    def _handle_trap(self, thread: Thread) -> None:
        breakpoints, registers = thread.process.breakpoints, thread.load()
        address = registers.trap_address()
        if not (address in breakpoints.originals or address in breakpoints.wires or address in breakpoints.tripped):
            self._handle_signal(thread, signal.SIGTRAP)
            return
        registers.pc = address
        if address in breakpoints.wires:
            breakpoints.cut_wire(address)
            thread.store()
            for watcher in self._with_the_displaced():
                with suppress(Unreadable):
                    watcher.tripped(thread, address)
        if address in breakpoints.originals:
            self._handle_breakpoint(thread)
        else:
            thread.store()
            self._resume(thread)

    def _handle_signal(self, thread: Thread, signum: int) -> None:
        for address, copy in thread.process.breakpoints.copies.items():
            if thread.registers.pc == copy:
                # A stack cannot be unwound from the copy. The change is not stored, so only the watchers see it.
                thread.registers.pc = address
        for watcher in self._watchers:
            signum = watcher.signalled(thread, signum)
        self._resume(thread, 0 if signum == DOORBELL else signum)

    def _handle_breakpoint(self, thread: Thread) -> None:
        registers = thread.registers
        breakpoints = thread.process.breakpoints
        address = registers.pc
        try:
            if address == breakpoints.return_trap:
                thread.complete_return()
            for hook in thread.process.hooks.get(address, ()):
                with suppress(Unreadable):
                    if on_return := hook(thread):
                        thread.divert_return(on_return)
                # A call that was made to fail never happens, so it concerns no later hook.
                if registers.pc != address:
                    break
        finally:
            if registers.pc == address:
                registers.pc = breakpoints.copies.get(address, address)
            thread.store()
        if registers.pc == address and address != breakpoints.return_trap:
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
            if thread.tid not in self._borrowers:
                thread.load()
                for watcher in self._watchers:
                    watcher.exiting(thread, ptrace.event_message(thread.tid))
        elif signum != signal.SIGTRAP and self._held is None:
            # It was stopped by job control, and must stay so until SIGCONT.
            ptrace.call(Action.LISTEN, thread.tid)
            procfs.stopped_under_tracer.add(thread.tid)
            return
        elif self._held is not None and ptrace.has_signal(thread.tid, "SigPnd", signal.SIGTRAP):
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
            inherited.remove_all_of(parent.process.breakpoints)
            parent.undo_diversions(inherited)
        is_wanted = parent.process.is_master and (self._workers or self._is_resident)
        if not (is_wanted and self._watchers):
            ptrace.call(Action.DETACH, pid)
            return
        process = self._processes[pid] = Tracee(pid, is_master=self._is_resident and _goes_into_the_background(parent))
        self._threads[pid] = Thread(pid, process)
        if self._held is None:
            self._introduce(process)
        self._resume(self._threads[pid])

    def _resume(self, thread: Thread, signum: int = 0) -> None:
        # The child of a vfork is never held, since its parent cannot stop until the child has gone on to exec.
        is_borrower = thread.tid in self._borrowers
        if self._held is not None and not is_borrower:
            self._held[thread.tid] = signum
        elif thread.process.stops_at_system_calls and not is_borrower:
            ptrace.call(Action.CONTINUE_TO_SYSTEM_CALL, thread.tid, signum)
        else:
            ptrace.call(Action.CONTINUE, thread.tid, signum)

    def _forget(self, thread: Thread) -> None:
        del self._threads[thread.tid]
        self._borrowers.discard(thread.tid)
        if self._held:
            self._held.pop(thread.tid, None)
        if process := self._processes.pop(thread.tid, None):
            for watcher in self._with_the_displaced():
                watcher.ended(process)
            process.close()


def _goes_into_the_background(parent: Thread) -> bool:
    """Whether its child is to be the master of a daemon."""
    own = [place for place in parent.trail().places if place.object.is_executable]
    return bool(own) and symbols.function_at(own[0].object.path, own[0].offset) == "ngx_daemon"


class Resident:
    """Keeps one watcher on a server from before it reads its conf until `close`."""

    _all: ClassVar[list[Resident]] = []

    def __init__(self, first_process: int, watcher: Watcher) -> None:
        """Raises Untraceable."""
        self.watcher = watcher
        self.failure: str | None = None
        """Why it has not held the server all the time."""
        self._tracer: Tracer | None = Tracer(first_process, (), [watcher], watch_master=True, is_resident=True)
        self._tracer.__enter__()
        self._all.append(self)

    @classmethod
    def step_aside(cls, master: int) -> Resident | None:
        """Return the one that held this server, if any did."""
        for resident in list(cls._all):
            if resident._tracer and master in resident._tracer._processes:
                resident._leave()
                return resident
        return None

    def come_back(self, master: int) -> None:
        try:
            tracer = Tracer(master, procfs.children(master), [self.watcher], watch_master=True, is_resident=True)
            self._tracer = tracer.__enter__()
        except (Untraceable, procfs.Gone) as error:
            if procfs.is_alive(master):
                self.failure = str(error)

    def _leave(self) -> None:
        tracer, self._tracer = self._tracer, None
        try:
            if tracer:
                tracer.__exit__()
        except (OSError, Untraceable) as error:
            # A process may make itself unreadable, or we may run out of descriptors.
            self.failure = f"the tracer had to leave the server: {error}"

    def close(self) -> None:
        self._all.remove(self)
        self._leave()
