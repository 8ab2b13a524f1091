"""The variables that `requires`, `env` and the driver start with."""

from __future__ import annotations

import os
import sys

from proberlib.probe.document import STUB_DIRECTIVES
from proberlib.scenario.directory import Scenario
from proberlib.scenario.kit import LIB, Kit
from proberlib.scenario.plan import Plan
from proberlib.scenario.shell import Shell
from proberlib.server import instruments, template
from proberlib.server.binary import program_name
from proberlib.server.build import Build
from proberlib.server.instance import Context
from proberlib.waiting import timeout_scale

# A run inside another run's driver must not take these for its own.
_OF_AN_OUTER_RUN = ("PROBER_SERVER_PID", "PROBER_BACKEND_PID", "PROBER_BACKEND_PORT", "PROBER_BACKEND_JOURNAL")
# The shell harness required these, so scripts read them under `set -u`.
_ALWAYS_SET = ("PROBER_MODULE", "PROBER_DIRECTIVE", "PROBER_PROBE")


def first_shell(plan: Plan, kit: Kit, socket_path: str) -> Shell:
    """For `requires`, which runs whether or not there is a build."""
    stale = [*_OF_AN_OUTER_RUN, *(["PROBER_PREFIX"] if "PROBER_SOCKET" in plan.variables else [])]
    if plan.variables.get("PROBER_PORT") == plan.variables.get("PROBER_RESOLVED_PORT"):
        stale.append("PROBER_PORT")
    env = dict.fromkeys(_ALWAYS_SET, "") | {name: value for name, value in plan.variables.items() if name not in stale}
    env |= {
        "PATH": os.pathsep.join([str(kit.bin), env.get("PATH", os.defpath)]),
        "PWD": str(kit.folder),
        "PROBER_PYTHON": sys.executable,
        "PROBER_SOCKET": socket_path,
        "PROBER_LIB": str(LIB),
        "PROBER_CLIENT": str(kit.folder / "prober"),
    }
    if isinstance(plan.build, Build):
        env["PROBER_BUILD"] = str(plan.build.folder or kit.stand_in_build(plan.build, plan.flavor))
    return Shell(Context(env, kit.folder), {name: value for name, value in env.items() if name.startswith("PROBER_")})


def for_env(shell: Shell, plan: Plan, build: Build, port: str) -> Shell:
    binary = build.nginx.path if build.folder else f"{shell.get('PROBER_BUILD')}/objs/{program_name(plan.flavor)}"
    return shell.exporting(
        **instruments.checking_variables(build.sanitized, shell.context.env),
        PROBER_FLAVOR=plan.flavor,
        PROBER_VERSION=plan.version,
        PROBER_RESOLVED_ROOT=shell.get("PROBER_ROOT") or os.getcwd(),
        PROBER_RESOLVED_BUILD=shell.get("PROBER_BUILD"),
        PROBER_PORT=port,
        PROBER_RESOLVED_PORT=port,
        PROBER_SERVER_BIN=str(binary),
        PROBER_MODULE_PATH=str(build.module_path or next(iter(build.modules), "")),
        PROBER_LOAD=template.load_directives(build.modules),
    )


def after_env(shell: Shell) -> Shell:
    """`env` may have changed the port and the scale. Shell arithmetic would read a scale of 010 as eight."""
    shell = shell.exporting(PROBER_RESOLVED_PORT=shell.get("PROBER_PORT") or shell.get("PROBER_RESOLVED_PORT"))
    scale = timeout_scale(shell.settings)
    return shell.setting(PROBER_TIMEOUT_SCALE=str(scale)) if shell.get("PROBER_TIMEOUT_SCALE") else shell


def for_driver(shell: Shell, scenario: Scenario, has_probe: bool) -> Shell:
    exported = ("PROBER_PREFIX", "PROBER_SERVER_PID", "PROBER_RESOLVED_PORT", "PROBER_SERVER_BIN")
    exported_even_if_empty = ("PROBER_BACKEND_PORT", "PROBER_BACKEND_JOURNAL")
    # Our helpers are programs, not functions of the runner's shell, so they see only what is exported.
    for_helpers = filter(shell.get, ("PROBER_TIMEOUT_SCALE", "PROBER_VALGRIND"))
    return shell.exporting(
        **{name: shell.get(name) for name in (*exported, *exported_even_if_empty, *for_helpers)},
        # For a driver that fills in a conf of its own.
        **({} if has_probe else {"PROBER_PROBE": STUB_DIRECTIVES}),
        PROBER_SCENARIO=str(scenario.path),
        PROBER_ERROR_LOG=str(shell.prefix / "logs" / "error.log"),
    )
