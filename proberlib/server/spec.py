"""All that it takes to boot a server, as often as needed."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from proberlib.conf.lua_sources import Excerpt
from proberlib.conf.origin import ConfOrigin
from proberlib.conf.prepare import Edit
from proberlib.conf.tree import Conf
from proberlib.probe.document import STUB_DIRECTIVES
from proberlib.process.confinement import Confinement
from proberlib.process.job import Job
from proberlib.process.launcher import Launcher
from proberlib.process.sandbox.plan import Plan
from proberlib.server import instruments
from proberlib.server.backends import Backends
from proberlib.server.binary import Nginx, file_holds, find_server_files
from proberlib.server.missing_code import MissingCode
from proberlib.server.target import Patience
from proberlib.settings import Settings
from proberlib.upstream.script import Script, script_named

if TYPE_CHECKING:
    from proberlib.trace.line_counter import LineCounter


@dataclass(frozen=True)
class Context:
    """What a shell hands down to the commands that it starts."""

    env: Mapping[str, str]
    cwd: str | Path
    rlimits: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    umask: int | None = None
    plan: Plan | None = None
    """What confines them."""

    def start(self, supervisor: Launcher, argv: Sequence[object], phase: str, **streams: int) -> Job:
        stdin, stdout, stderr = map(streams.get, ("stdin", "stdout", "stderr"))
        return supervisor.start(
            [str(word) for word in argv],
            phase=phase,
            env=self.env,
            cwd=self.cwd,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            rlimits=self.rlimits,
            umask=self.umask,
            plan=self.plan,
        )


class Attendants(NamedTuple):
    """What runs beside one server, such as the mock servers of a suite's block."""

    ports: Sequence[int]
    """Those on loopback that the server may reach, besides those of its `Backends`."""
    on_ready: Callable[[], None]
    """Called once the workers wait for clients."""


@dataclass(frozen=True)
class ServerSpec:
    """Make one with `from_settings`, vary it with `dataclasses.replace`, and hand it to `boot`."""

    # The program.
    nginx: Nginx
    modules: Sequence[Path]
    """The dynamic modules to load."""
    probe_module: Path | None
    """The file that holds PROBER_MODULE's code: one of `modules`, or the binary of a static build."""
    sanitized: bool
    context: Context
    helper_modules: Sequence[Path] = ()
    """Those of `modules` that we load because the user's own need them."""

    # How it runs.
    tunables: bool = True
    wrapper: Sequence[str] = ()
    """A valgrind command."""
    stand_in: Sequence[str] = ()
    """A command that runs in nginx's place, and gets its arguments. The conf is then not tested first."""
    patience: Patience = field(default_factory=Patience)
    confinement: Confinement | None = None
    """Every server of the `hunt` command has one. See `hunted.confined`."""
    memory_allowance: int | None = None
    """For such a server: see `RunawayGuard`."""
    line_counter: LineCounter | None = None
    """If there is one, it learns which of the modules' lines run, from the loading of the conf until the exit."""
    missing_code: MissingCode | None = None
    """If there is one, it learns which Lua modules were not found."""

    # Its conf. With neither a file nor a text, `location` and `http` fill a minimal one.
    conf_file: Path | None = None
    conf_text: str | None = None
    port: int | None = None
    """What @PORT@ becomes, for a conf that spells it out elsewhere. By default, a free one is leased."""
    location: str = ""
    http: str = ""
    probe: str = ""
    """The directives of a module's own probe. They count only if `has_probe`."""
    probe_zone: str = ""
    backend: Script | None = None
    """What the fake upstream plays. Without one, it is a correct server of the protocol that the conf speaks to it."""
    is_real_conf: bool = False
    """Whether `conf_file` is a production conf, all of whose listeners move to loopback ports of ours."""
    origin: ConfOrigin = field(default_factory=ConfOrigin)
    """For such a conf: what is known of it besides its path."""
    redirects_outbound: bool = False
    """Whether every pass, upstream, resolver and syslog target is pointed at a fake upstream, after `edits`."""
    follows_own_servers: bool = True
    """Whether a pass to another server of the same conf still leads there. If not, it too gets a fake upstream."""
    edits: Sequence[Edit] = ()
    """Each changes the conf's tree, before the paths that it writes are moved into the prefix."""
    last_edits: Sequence[Callable[[Conf, Path], None]] = ()
    """Each gets the tree and the prefix, once the prefix has its links to the user's files."""
    workers: int | None = None
    """In place of the conf's own number."""
    has_ways_in: bool = False
    """Whether the minimal conf gets the listener and the locations of `varied.add_ways_in`."""
    has_small_buffers: bool = False
    has_files_to_touch: bool = False
    furnish: Callable[[Path], None] | None = None
    """Puts files into each new prefix, before the conf is read."""
    attend: Callable[[Path, Launcher, Backends], AbstractContextManager[Attendants]] | None = None
    """Entered for each new prefix after `furnish`, and left once its server has ended."""
    prefix_parent: Path | None = None
    """Where the prefix is made, so that `..` leads somewhere. By default, among the temporary files."""
    excerpts: Sequence[Excerpt] = ()
    """The user's texts from which `conf_text` and those files were made, so that a line of Lua can be found there."""
    originals: Mapping[Path, Path] = field(default_factory=dict)
    """For each folder that nginx sees as a copy, the user's own."""

    @classmethod
    def from_settings(
        cls, settings: Settings, conf_file: str | os.PathLike[str] | None = None, nginx: Nginx | None = None
    ) -> ServerSpec:
        """Raises UsageError for a wrong setting, and plain ProberError if the build is missing or stale.

        `nginx` takes the place of the one that the settings name.
        """
        wrapper = instruments.memcheck_command() if settings.valgrind else settings.wrapper
        files = find_server_files(settings, nginx)
        nginx, modules = files.nginx, files.modules
        sanitized = settings.sanitized or instruments.is_sanitized([nginx.path, *modules], settings.environment)
        env = {**settings.environment, **instruments.checking_variables(sanitized, settings.environment)}
        return cls(
            nginx,
            modules,
            files.probe_module,
            sanitized,
            Context(env, os.getcwd()),
            helper_modules=files.helper_modules,
            tunables=settings.tunables,
            wrapper=wrapper,
            patience=Patience.of(settings),
            conf_file=None if conf_file is None else Path(conf_file),
            location=settings.location,
            http=settings.http,
            probe=settings.probe,
            probe_zone=settings.probe_zone,
            backend=None if settings.backend is None else script_named(settings.backend),
        )

    @property
    def is_minimal(self) -> bool:
        return self.conf_file is None and self.conf_text is None

    @property
    def has_probe(self) -> bool:
        """Whether a module is there to serve `probe`. If not, nginx is read from outside alone."""
        directive = os.fsencode(re.split(r"[\s;]", self.probe.strip())[0])
        if not directive or self.probe == STUB_DIRECTIVES:
            return False
        return self.probe_module is not None or any(file_holds(module, directive) for module in self.modules)
