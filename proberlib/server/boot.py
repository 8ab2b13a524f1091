"""The one way to boot nginx, and the handle on a server that we booted."""

from __future__ import annotations

import logging
import os
import resource
import signal
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import psutil

from proberlib.conf import hazards
from proberlib.conf.additions import ERROR_LOG
from proberlib.conf.copies import CONF, Copies
from proberlib.conf.listeners import listeners
from proberlib.conf.tree import Directive
from proberlib.errors import ProberError, UsageError
from proberlib.probe import procfs, sockets
from proberlib.probe.generation import GenerationCounter
from proberlib.probe.outside import SETTLE_SECONDS, OutsideReader, members_of
from proberlib.process.job import Job
from proberlib.process.launcher import Launcher
from proberlib.process.supervisor import Supervisor
from proberlib.server import boot_errors, configure, instruments
from proberlib.server.backends import Backends
from proberlib.server.configure import ConfFacts
from proberlib.server.confining import confined_context
from proberlib.server.logs import LogTail, read_lines
from proberlib.server.ports import lease_ports, ports_from
from proberlib.server.runaways import RunawayGuard
from proberlib.server.spec import Attendants, Context, ServerSpec
from proberlib.server.target import LOOPBACK, Target
from proberlib.traffic.connection import Endpoint
from proberlib.waiting import wait_until

_BOOT_SECONDS = 30
_SETUP_SECONDS = 1
_STOP_SECONDS = 5
_NO_WORKERS = "nginx's workers cannot start"
_shared_supervisor: ContextVar[tuple[Supervisor, str]] = ContextVar("shared_supervisor")
"""With the network that it was started in."""
_log = logging.getLogger(__name__)


@contextmanager
def one_supervisor_for_all_boots() -> Iterator[None]:
    """To start a supervisor takes as long as to start nginx. This thread's servers must end within the block."""
    with Supervisor(in_background=True) as supervisor:
        token = _shared_supervisor.set((supervisor, _our_network()))
        try:
            yield
        finally:
            _shared_supervisor.reset(token)


def _our_network() -> str:
    return os.path.realpath("/proc/self/ns/net")


def _supervisor_for_a_boot() -> AbstractContextManager[Launcher]:
    """A server runs in its supervisor's network. If we have since moved into a private one, it must be there too."""
    shared, network = _shared_supervisor.get((None, ""))
    if shared and network == _our_network():
        return shared.part()
    return Supervisor()


def boot(spec: ServerSpec) -> OwnServer:
    """Write the spec's conf into a new prefix, and return once the workers wait for clients."""
    with ExitStack() as resources:
        port = spec.port or resources.enter_context(lease_ports())
        supervisor = resources.enter_context(_supervisor_for_a_boot())
        prefix = make_prefix(supervisor, spec.prefix_parent, is_private=spec.confinement is not None)
        if spec.confinement:
            supervisor.prepare_to_confine()
        if spec.furnish:
            spec.furnish(prefix)
        backends = resources.enter_context(closing(Backends(spec.backend, serve_html=spec.confinement is not None)))
        attendants = Attendants((), lambda: None)
        if spec.attend:
            attendants = resources.enter_context(spec.attend(prefix, supervisor, backends))
        if spec.missing_code:
            resources.callback(spec.missing_code.read_log_in, prefix)
        copies = configure.write_conf(spec, prefix, port, ports_from(port, resources), backends)
        context = spec.context
        if spec.confinement:
            ports = [*backends.ports(), *attendants.ports]
            context = confined_context(context, spec.confinement, copies, ports, spec.origin.root)
        with _explained_by(copies), _testing_conf(spec, context, supervisor, copies), ExitStack() as started:
            server = _start(spec, context, supervisor, copies, port, started)
            resources.enter_context(started.pop_all())
        server.backends = backends
        if spec.confinement:
            resources.enter_context(closing(RunawayGuard(server.master, is_ours, spec.memory_allowance)))
        attendants.on_ready()
        server.resources.enter_context(resources.pop_all())
        return server


def boot_in(prefix: Path, port: int, spec: ServerSpec, supervisor: Launcher, written: Copies | None) -> OwnServer:
    """Boot the conf that a scenario has put into `prefix`, under the scenario's own limits. The prefix stays.

    `written` leads from nginx's messages back to the template, if the conf came from one.
    """
    with ExitStack() as resources:
        copies = configure.complete_conf(spec, prefix)
        with _explained_by(written or copies):
            _test_conf(spec, spec.context, supervisor, copies)
            # Its conf may have only stream listeners, since its driver brings the client.
            server = _start(spec, spec.context, supervisor, copies, port, resources, Endpoint(LOOPBACK, port))
        server.resources.enter_context(resources.pop_all())
        return server


@contextmanager
def _explained_by(copies: Copies) -> Iterator[None]:
    try:
        yield
    except ProberError as error:
        error.args = (copies.explain(str(error)),)
        raise


@contextmanager
def _testing_conf(spec: ServerSpec, context: Context, supervisor: Launcher, copies: Copies) -> Iterator[None]:
    """A start that succeeds proves the conf, so as a rule the test runs only to say whether the conf is to blame."""
    if spec.wrapper:
        # valgrind would take seconds to fail.
        _test_conf(spec, context, supervisor, copies)
    try:
        yield
    except Exception:
        if not spec.wrapper:
            _test_conf(spec, context, supervisor, copies)
        raise


def make_prefix(supervisor: Launcher, parent: Path | None = None, *, is_private: bool = False) -> Path:
    """A folder for one nginx to run in, which is deleted however the run ends."""
    prefix = supervisor.make_folder("prober", parent)
    if not is_private:
        # The user's program may rewrite the conf with any `user`, whose workers must then reach their files.
        prefix.chmod(0o711)
    (prefix / "logs").mkdir()
    (prefix / "conf").mkdir()
    return prefix


def _start(
    spec: ServerSpec,
    context: Context,
    supervisor: Launcher,
    copies: Copies,
    port: int,
    resources: ExitStack,
    endpoint: Endpoint | None = None,
) -> OwnServer:
    nginx, prefix, logs = spec.nginx, copies.prefix, copies.prefix / "logs"
    _log.debug("booting %s %s; modules: %s", nginx.flavor, nginx.version, ", ".join(map(str, spec.modules)) or "none")
    _log.debug("its conf is %s, and its port %d", prefix / CONF, port)
    command, context = _command(spec, prefix), _with_server_variables(spec, context)
    facts = configure.read_facts(spec, copies.conf, prefix, port)
    endpoint = endpoint or facts.endpoint
    if endpoint is None:
        where = spec.conf_file or "the conf"
        cure = "add `listen 127.0.0.1:@PORT@;` to a server block"
        if spec.is_real_conf and not copies.conf.blocks("http", "server"):
            cure = "see that its includes find the files with its servers"
        raise UsageError(f"{where} has no TCP listener; {cure}")

    log = LogTail(prefix / ERROR_LOG)
    if spec.wrapper:
        command = [*spec.wrapper, f"--log-file={logs}/valgrind.%p", *command]
    with (logs / "server.err").open("ab") as file:
        launch = partial(context.start, supervisor, command, "server", stdout=file.fileno(), stderr=file.fileno())
        if spec.line_counter:
            # The helpers, which must start quickly, have no use for it.
            from proberlib.server.counted import launch_counted

            job = launch_counted(launch, spec, copies, resources)
        else:
            job = launch()
    server = OwnServer(spec, copies, endpoint, facts, job)
    resources.callback(server.stop)
    server.await_workers(log)
    # Under valgrind the real limit is valgrind's own.
    if not facts.has_master and facts.descriptor_limit and not spec.wrapper:
        _limit_descriptors(server.master(), facts.descriptor_limit)
    _log.debug("master %d is ready on %s", server.master(), server.endpoint)
    return server


def _limit_descriptors(pid: int, limit: int) -> None:
    """nginx applies `worker_rlimit_nofile` as it starts a worker, which with `master_process off` it never does."""
    _, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (min(limit, hard), hard))


def _command(spec: ServerSpec, prefix: Path) -> list[object]:
    nginx = spec.nginx
    program = spec.stand_in or [str(nginx.path)]
    command: list[object] = [*program, "-p", prefix, "-c", CONF]
    # Before it has read the conf, nginx logs to its built-in path. The option came with 1.19.5.
    if nginx.configured.get("error-log-path", "stderr") != "stderr" and nginx.is_at_least(1, 19, 5):
        command += ["-e", ERROR_LOG]
    return command


def _with_server_variables(spec: ServerSpec, context: Context) -> Context:
    return replace(context, env=instruments.server_variables(context.env, spec.modules, spec.tunables))


def _test_conf(spec: ServerSpec, context: Context, supervisor: Launcher, copies: Copies) -> None:
    """Raises BootFailed unless `nginx -t` accepts it."""
    if spec.stand_in:
        return
    command, context = [*_command(spec, copies.prefix), "-t"], _with_server_variables(spec, context)
    output = copies.prefix / "logs" / "conftest"
    with output.open("wb") as file:
        job = context.start(supervisor, command, "config test", stdout=file.fileno(), stderr=file.fileno())
    status = job.wait(_BOOT_SECONDS * spec.patience.scale)
    job.sweep()
    if status is None or status < 0:
        raise boot_errors.failure("nginx crashed or hung while testing the conf", read_lines(output))
    if status > 0:
        raise boot_errors.failure("nginx rejected the conf", read_lines(output))


class OwnServer(Target):
    """An nginx that this process booted. Only such a server may be traced or changed; any other is only read."""

    def __init__(self, spec: ServerSpec, copies: Copies, endpoint: Endpoint, facts: ConfFacts, job: Job) -> None:
        self.spec = spec
        self.folder = folder = copies.prefix
        """The prefix."""
        self.copies = copies
        self.conf = copies.conf
        """The tree that it booted with."""
        self.backends = Backends()
        """The fake upstreams that were started for its conf."""
        self.resources = ExitStack()
        """What `close` ends: the server, then its fake upstreams, its prefix and its ports."""
        self._facts = facts
        self._job = job
        self._first_master = job.pid
        self._is_stopped = False
        self._generations = GenerationCounter(self.master)
        settle_seconds = SETTLE_SECONDS * spec.patience.scale
        self.reader = OutsideReader(self.master, settle_seconds, self._generations, self._masters_on_file)
        super().__init__(
            endpoint, spec.patience, self.reader, master=self.master, prefix=str(folder), has_probe=spec.has_probe
        )
        self.endpoints = [configure.endpoint_of(listener, spec.nginx) for listener in listeners(self.conf)]

    @cached_property
    def foreign_upstreams(self) -> list[Directive]:
        """The directives through which a request could reach a server that is none of ours."""
        if self.spec.redirects_outbound:
            return []
        ports = [*self.backends.ports(), *(endpoint.port for endpoint in self.endpoints)]
        return hazards.foreign_upstreams(self.conf, ports)

    def master(self) -> int:
        """After a binary upgrade, or a restart by a driver's own hand, only the pid files name the live one."""
        if not self._facts.is_daemon and procfs.is_alive(self._first_master):
            return self._first_master
        return next(iter(self._pids_on_file()), self._first_master)

    def _masters_on_file(self) -> list[int]:
        return self._pids_on_file() if self._facts.is_daemon else []

    def _pids_on_file(self, suffixes: Sequence[str] = ("", ".oldbin")) -> list[int]:
        """Those that are alive and ours. A file can outlive its process, and then name a stranger."""
        pids = []
        for suffix in suffixes:
            with suppress(OSError, ValueError):
                pids.append(int(Path(f"{self._facts.pid_file}{suffix}").read_text()))
        return [pid for pid in pids if procfs.is_alive(pid) and (pid == self._first_master or is_ours(pid))]

    def listens_on(self, port: int) -> bool:
        with suppress(procfs.Gone, PermissionError):
            return any(held.state == "LISTEN" and held.port == port for held in sockets.held_by(self.master()))
        return False

    def await_workers(self, log: LogTail) -> None:
        """`log` follows the error log from just before the start."""
        seconds = _BOOT_SECONDS * self.scale
        if self._facts.is_daemon:
            launched = self._job.wait(seconds) == 0
            if not (launched and (pids := wait_until(lambda: self._pids_on_file([""]), _STOP_SECONDS * self.scale))):
                raise self._boot_failure("nginx did not go into the background", log)
            self._first_master = pids[0]
        # A start under valgrind takes seconds, during which other threads of ours have work to do.
        interval = 0.02 if self.spec.wrapper or self.spec.stand_in else 0.002
        if not wait_until(lambda: self._is_ready(log), seconds, interval):
            raise self._boot_failure(f"nginx was not ready after {seconds} s", log)
        with suppress(procfs.Gone):
            # A snapshot looks so often that it would take a core from workers that are still setting themselves up.
            if len(members := members_of(self._first_master)) > 1:
                wait_until(lambda: procfs.are_at_rest(members), _SETUP_SECONDS, interval)
        with suppress(ProberError):
            if self.reader.snapshot(["config_generation"]).workers:
                return
        raise self._boot_failure(_NO_WORKERS, log)

    def _is_ready(self, log: LogTail) -> bool:
        # No connection is made: one could reach another program on the port, and would count against nginx.
        master = self._first_master
        try:
            if not self._facts.has_master:
                # It has read its conf once it has a TCP listener or, failing one, a pid file.
                listening = any(held.state == "LISTEN" for held in sockets.held_by(master))
                return (listening or master in self._pids_on_file()) and procfs.rest_mark(master) is not None
            if not procfs.status(master).awaits_signals:
                return False
            if procfs.children(master):
                return True
        except procfs.Gone:
            raise self._boot_failure("nginx exited while starting", log) from None
        if log.first("cannot be respawned"):
            raise self._boot_failure(_NO_WORKERS, log)
        return False

    def _boot_failure(self, headline: str, log: LogTail) -> boot_errors.BootFailed:
        said = list(dict.fromkeys(read_lines(self.folder / "logs" / "server.err"))) or list(log.matching(""))
        return boot_errors.failure(headline, said[-10:])

    def terminate(self, pid: int) -> None:
        """Send SIGTERM to `pid` and to a daemon's masters, and wait for them to be gone."""
        pids = set(filter(is_ours, [pid, *self._masters_on_file()]))
        for master in pids:
            _log.debug("stopping master %d", master)
            with suppress(ProcessLookupError):
                os.kill(master, signal.SIGTERM)
            if self.spec.wrapper:
                instruments.let_workers_finish(master, self.scale)
        # Until it is reaped a pid still answers `kill -0`, which drivers poll.
        wait_until(lambda: not any(map(psutil.pid_exists, pids)), _STOP_SECONDS * self.scale)
        if self._job.pid in pids or self._job.wait(0) is not None:
            self._job.sweep()

    def stop(self) -> None:
        """End nginx and all that it started, but keep its prefix, so that the logs can be read."""
        self._generations.close()
        if not self._is_stopped:
            self.terminate(self._job.pid)
            self._is_stopped = True

    def close(self) -> None:
        self.resources.close()

    def __enter__(self) -> OwnServer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_ours(pid: int) -> bool:
    """Whether it descends from this process. A stale pid may by now belong to a stranger."""
    try:
        return pid > 1 and any(parent.pid == os.getpid() for parent in psutil.Process(pid).parents())
    except psutil.Error:
        return False
