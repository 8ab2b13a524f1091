"""Starts a server so that the lines which its modules run are counted, from the first directive on."""

from __future__ import annotations

import fcntl
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from proberlib.building.built import origin_of
from proberlib.conf.copies import CONF, Copies
from proberlib.probe import procfs
from proberlib.process.job import Job
from proberlib.server.spec import ServerSpec
from proberlib.trace.line_counter import Identity, LineCounter
from proberlib.trace.stack import Untraceable
from proberlib.waiting import wait_until

_START_SECONDS = 30
_LEASE_SECONDS = 5


def launch_counted(launch: Callable[[], Job], spec: ServerSpec, copies: Copies, resources: ExitStack) -> Job:
    """A server that cannot be traced starts all the same, and the counter learns why."""
    counter = spec.line_counter
    assert counter
    # Only the user's own directives have a place in a file.
    counter.used_directives |= {directive.name for directive in copies.conf.walk() if directive.span}
    identities = [one for one in _enrol(counter, spec, copies) if not counter.counts[one].unknown]
    if not identities:
        return launch()

    # A hunt with no module never loads the tracer.
    from proberlib.trace.line_wires import LineWires
    from proberlib.trace.tracer import Resident

    job = None
    try:
        with _lease_on(copies.prefix / CONF) as is_wanted:
            job = launch()
            pid = job.pid
            wait_until(lambda: is_wanted() or not procfs.is_alive(pid), _START_SECONDS * spec.patience.scale, 0.0005)
            resident = Resident(pid, LineWires({identity: counter.counts[identity] for identity in identities}))
    except Untraceable as reason:
        # If nginx has died, the caller will say why.
        if job is None or procfs.is_alive(job.pid):
            counter.give_up(identities, str(reason))
        return job or launch()

    def leave() -> None:
        resident.close()
        if resident.failure:
            counter.give_up(identities, resident.failure)

    resources.callback(leave)
    return job


def enrol_own(counter: LineCounter, spec: ServerSpec) -> list[Identity]:
    """The modules that the user has named or, failing any, those that were added to nginx's own build."""
    own = [module for module in spec.modules if module not in spec.helper_modules]
    found = [counter.enrol(module, is_users_own=True) for module in own]
    folder = _folder_of(spec.nginx.path)
    if folder or (not own and "add-module" in spec.nginx.configured):
        found.append(counter.enrol(spec.nginx.path, is_users_own=folder is not None, is_nginx=True, folder=folder))
    return found


def _enrol(counter: LineCounter, spec: ServerSpec, copies: Copies) -> list[Identity]:
    found = enrol_own(counter, spec)
    if any(counter.counts[identity].is_users_own for identity in found):
        return found
    for directive in copies.conf.children("load_module"):
        module = copies.prefix / directive.first
        if module.is_file():
            found.append(counter.enrol(module, is_users_own=not spec.is_real_conf))
    return found


def _folder_of(path: Path) -> Path | None:
    built = origin_of(path)
    return built.folder if built else None


@contextmanager
def _lease_on(conf: Path) -> Iterator[Callable[[], bool]]:
    """The kernel holds up whoever opens the file until the block ends. The function tells whether someone waits."""
    with ExitStack() as opened:
        descriptor = os.open(conf, os.O_RDONLY)
        opened.callback(os.close, descriptor)
        # The kernel tells us of the opener with a signal. By default that is SIGIO, which would kill us.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        if not wait_until(lambda: _take_lease(descriptor), _LEASE_SECONDS):
            raise Untraceable("another program keeps nginx's conf open")
        yield lambda: fcntl.fcntl(descriptor, fcntl.F_GETLEASE) != fcntl.F_WRLCK


def _take_lease(descriptor: int) -> bool:
    """False while the file is open elsewhere, as in a child that another of our threads is just starting."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except BlockingIOError:
        return False
    except OSError as error:
        raise Untraceable(f"no file lease can be had in the temporary folder: {error.strerror}") from None
    return True
