"""The variables that `requires`, `env` and the driver start with."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from proberlib.conf.placeholders import load_directives
from proberlib.probe.document import STUB_DIRECTIVES
from proberlib.scenario.compat.kit import LIB, Kit
from proberlib.scenario.compat.shell import Shell
from proberlib.server import instruments
from proberlib.server.binary import DEFAULT_FLAVOR, DEFAULT_VERSION, program_name, source_build
from proberlib.server.spec import Context, ServerSpec
from proberlib.settings import Settings

# Scripts start in the kit directory, so what the user wrote relative to their own is made absolute.
_PATHS = ("PROBER_ROOT", "PROBER_BUILD", "PROBER_CONF", "PROBER_PREFIX", "TMPDIR")
# A run inside another run's driver must not take these for its own.
_OF_AN_OUTER_RUN = ("PROBER_SERVER_PID", "PROBER_BACKEND_PID", "PROBER_BACKEND_PORT", "PROBER_BACKEND_JOURNAL")
# The shell harness required these, so scripts read them under `set -u`.
_ALWAYS_SET = ("PROBER_MODULE", "PROBER_DIRECTIVE", "PROBER_PROBE")
# These choose among scenarios or gather their results, so a rerun of one scenario leaves them out.
_BATCH_ONLY = ("PROBER_SHARD", "PROBER_JUNIT", "PROBER_JOBS", "PROBER_SCENARIOS", "PROBER_SCENARIO_JOBS")


def build_name(settings: Settings, spec: ServerSpec | None) -> tuple[str, str]:
    """The flavor and the version. Scripts put the two together again to find the build."""
    flavor, version = DEFAULT_FLAVOR, DEFAULT_VERSION
    if spec:
        flavor, version = spec.nginx.flavor, spec.nginx.version
        folder = source_build(settings, spec.nginx)
        if folder and folder.parent.name == ".build" and "-" in folder.name:
            flavor, version = folder.name.split("-", 1)
    return settings.flavor or flavor, settings.nginx_version or version


def build_warnings(settings: Settings, spec: ServerSpec | None) -> list[str]:
    """The version that the user asks for only names a build folder. If there is none, another nginx may run."""
    if spec and not source_build(settings, spec.nginx):
        nginx, (flavor, version) = spec.nginx, build_name(settings, spec)
        if flavor != nginx.flavor or not version.startswith(nginx.version):
            wanted = f"{flavor}-{version}"
            return [f"ran {nginx.flavor} {nginx.version}, not {wanted}; PROBER_ROOT or PROBER_BUILD names a build"]
    return []


def fixes_port_or_prefix(settings: Settings) -> bool:
    """A port or a prefix that the user fixed can serve only one scenario at a time."""
    return any(map(settings.environment.get, ("PROBER_PORT", "PROBER_PREFIX")))


def for_rerun(settings: Settings) -> dict[str, str]:
    names = sorted(name for name in settings.environment if name.startswith("PROBER_") and name not in _BATCH_ONLY)
    return {name: settings.environment[name] for name in names}


def _inherited(settings: Settings) -> dict[str, str]:
    stale = list(_OF_AN_OUTER_RUN)
    if settings.runner_socket:
        stale.append("PROBER_PREFIX")
    if settings.environment.get("PROBER_PORT") == settings.environment.get("PROBER_RESOLVED_PORT"):
        stale.append("PROBER_PORT")
    env = {name: value for name, value in settings.environment.items() if name not in stale}
    env |= {name: os.path.abspath(env[name]) for name in _PATHS if env.get(name)}
    if fakesrv := env.get("PROBER_FAKESRV"):
        env["PROBER_FAKESRV"] = os.path.abspath(shutil.which(fakesrv) or fakesrv)
    return dict.fromkeys(_ALWAYS_SET, "") | env


def for_requires(settings: Settings, spec: ServerSpec | None, kit: Kit) -> Shell:
    """`requires` runs whether or not there is a build."""
    env = _inherited(settings)
    directives = {"PROBER_LOCATION": settings.location, "PROBER_HTTP": settings.http}
    env |= {name: text for name, text in directives.items() if text or name in env}
    if settings.valgrind:
        env["PROBER_VALGRIND"] = " ".join(instruments.memcheck_command())
        env["PROBER_TIMEOUT_SCALE"] = env.get("PROBER_TIMEOUT_SCALE") or str(settings.scale)
    env |= {
        "PATH": os.pathsep.join([str(kit.bin), env.get("PATH", os.defpath)]),
        "PWD": str(kit.folder),
        "PROBER_PYTHON": sys.executable,
        "PROBER_SOCKET": str(kit.socket),
        "PROBER_LIB": str(LIB),
        "PROBER_CLIENT": str(kit.folder / "prober"),
    }
    if spec:
        folder = source_build(settings, spec.nginx)
        env["PROBER_BUILD"] = str(folder or kit.stand_in_build(spec, build_name(settings, spec)[0]))
    return Shell(Context(env, kit.folder), {name: value for name, value in env.items() if name.startswith("PROBER_")})


def for_env(shell: Shell, settings: Settings, spec: ServerSpec, port: int) -> Shell:
    (flavor, version), build = build_name(settings, spec), shell.variables["PROBER_BUILD"]
    binary = spec.nginx.path
    if not source_build(settings, spec.nginx):
        binary = Path(build, "objs", program_name(flavor))
    return shell.exporting(
        **instruments.checking_variables(spec.sanitized, shell.context.env),
        PROBER_SANITIZED=str(int(spec.sanitized)),
        PROBER_FLAVOR=flavor,
        PROBER_VERSION=version,
        PROBER_RESOLVED_ROOT=str(settings.root or os.getcwd()),
        PROBER_RESOLVED_BUILD=build,
        PROBER_PORT=str(port),
        PROBER_RESOLVED_PORT=str(port),
        PROBER_SERVER_BIN=str(binary),
        PROBER_MODULE_PATH=str(spec.probe_module or next(iter(spec.modules), "")),
        PROBER_LOAD=load_directives(spec.modules),
    )


def after_env(shell: Shell) -> Shell:
    """`env` may have changed the port and the scale. Shell arithmetic would read a scale of 010 as eight."""
    shell = shell.exporting(PROBER_RESOLVED_PORT=str(shell.settings.port or shell.port))
    scale = shell.settings.timeout_scale
    return shell.assigning(PROBER_TIMEOUT_SCALE=str(scale)) if scale else shell


def for_driver(shell: Shell, scenario: Path, has_probe: bool) -> Shell:
    exported = ("PROBER_PREFIX", "PROBER_SERVER_PID", "PROBER_RESOLVED_PORT", "PROBER_SERVER_BIN")
    exported_even_if_empty = ("PROBER_BACKEND_PORT", "PROBER_BACKEND_JOURNAL")
    # Our helpers are programs, not functions of the runner's shell, so they see only what is exported.
    for_helpers = filter(shell.variables.get, ("PROBER_TIMEOUT_SCALE", "PROBER_VALGRIND"))
    if not has_probe:
        # This is for a driver that fills in a conf of its own.
        shell = shell.exporting(PROBER_PROBE=STUB_DIRECTIVES)
    return shell.exporting(
        **{name: shell.variables.get(name, "") for name in (*exported, *exported_even_if_empty, *for_helpers)},
        PROBER_SCENARIO=str(scenario),
        PROBER_ERROR_LOG=str(shell.prefix / "logs" / "error.log"),
    )
