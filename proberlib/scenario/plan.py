"""What all scenarios of one run share: the build, the limits and the starting variables."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from proberlib.errors import ProberError, UsageError
from proberlib.process.limits import Limits
from proberlib.server import instruments
from proberlib.server.binary import DEFAULT_FLAVOR, DEFAULT_VERSION
from proberlib.server.build import Build, resolve_build

# Everything starts in the kit directory, so what the user wrote relative to their own is made absolute.
_PATH_VARIABLES = ("PROBER_ROOT", "PROBER_BUILD", "PROBER_CONF", "PROBER_PREFIX", "TMPDIR")


@dataclass(frozen=True)
class Options:
    output: Path = Path("prober.out")
    limits: Limits = field(default_factory=Limits)
    nginx: str | None = None
    flavor: str | None = None
    version: str | None = None
    load: Sequence[str] = ()
    location: str | None = None
    http: str | None = None
    tunables: bool = True
    valgrind: bool = False


@dataclass(frozen=True)
class Plan:
    options: Options
    variables: Mapping[str, str]
    build: Build | ProberError
    """A missing build is an error only for scenarios whose `requires` does not skip them."""
    flavor: str
    version: str
    memcheck: Sequence[str]

    @property
    def limits(self) -> Limits:
        sanitized = isinstance(self.build, Build) and self.build.sanitized
        return replace(self.options.limits, instrumented=sanitized or bool(self.variables.get("PROBER_VALGRIND")))

    @property
    def warnings(self) -> list[str]:
        """VERSION is free text that names a build folder. Without that folder it may not be what runs."""
        if isinstance(self.build, Build) and not self.build.folder:
            nginx = self.build.nginx
            if self.flavor != nginx.flavor or not self.version.startswith(nginx.version):
                wanted = f"{self.flavor}-{self.version}"
                return [f"ran {nginx.flavor} {nginx.version}, not {wanted}; PROBER_ROOT or PROBER_BUILD names a build"]
        return []


def make_plan(options: Options) -> Plan:
    variables = dict(os.environ)
    variables |= {name: os.path.abspath(variables[name]) for name in _PATH_VARIABLES if variables.get(name)}
    if fakesrv := variables.get("PROBER_FAKESRV"):
        variables["PROBER_FAKESRV"] = os.path.abspath(shutil.which(fakesrv) or fakesrv)
    flags = {"PROBER_LOCATION": options.location, "PROBER_HTTP": options.http}
    variables |= {name: value for name, value in flags.items() if value is not None}
    memcheck = instruments.memcheck_command() if options.valgrind else []
    if memcheck:
        variables["PROBER_VALGRIND"] = " ".join(memcheck)
        variables.setdefault("PROBER_TIMEOUT_SCALE", str(instruments.VALGRIND_SCALE))

    try:
        build = resolve_build(variables, options.nginx, options.flavor, options.version, options.load)
    except UsageError:
        raise
    except ProberError as error:
        return Plan(options, variables, error, options.flavor or DEFAULT_FLAVOR, options.version or DEFAULT_VERSION, [])
    flavor, version = build.nginx.flavor, build.nginx.version
    # Scripts put the two together again to find the build.
    if build.folder and build.folder.parent.name == ".build" and "-" in build.folder.name:
        flavor, version = build.folder.name.split("-", 1)
    return Plan(options, variables, build, options.flavor or flavor, options.version or version, memcheck)
