"""Boots a conf until nginx accepts it, and supplies each time what nginx says that it lacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from proberlib.building import loading
from proberlib.conf import definitions, languages
from proberlib.conf.envsubst import StandIn
from proberlib.conf.real import RealConf
from proberlib.errors import ProberError, UsageError
from proberlib.server import configure
from proberlib.server.boot import boot
from proberlib.server.boot_errors import BootFailed, UnknownName
from proberlib.server.helper_modules import HelperModules, package_of
from proberlib.server.spec import ServerSpec


class Bootable(NamedTuple):
    spec: ServerSpec
    remarks: Sequence[str] = ()
    """What was supplied, or taken to mean something else."""
    gaps: Sequence[str] = ()
    """The parts of the conf that are missing, and that may hold the code which leaks."""


def made_bootable(spec: ServerSpec) -> Bootable:
    """For a real conf. Raises the error of the last boot if there is nothing more to supply."""
    helpers = _helpers_for(spec)
    supplied_variables: set[str] = set()
    first_errors: dict[str, ProberError] = {}
    while True:
        try:
            return with_helper_modules(spec, helpers)
        except ProberError as error:
            assert spec.conf_file
            real = RealConf(spec.conf_file, spec.origin, configure.configured_for(spec.nginx))
            if template := languages.description(real.conf):
                cure = "Hunt the file that it is rendered to, or the output of `nginx -T` where that is installed."
                raise UsageError(f"{template}\nnginx cannot load that. {cure}\n{error}") from None
            suspects = _stand_ins_on_its_line(error, real.stand_ins)
            if name := next((name for name in suspects if len(real.stand_ins[name].guesses) > 1), None):
                first_errors.setdefault(name, error)
                refusals = {**spec.origin.refusals, name: spec.origin.refusals.get(name, 0) + 1}
                spec = replace(spec, origin=replace(spec.origin, refusals=refusals))
            elif (name := _undefined_variable(error, real)) and name not in supplied_variables:
                supplied_variables.add(name)
                spec = replace(spec, edits=[*spec.edits, partial(definitions.supply_variable, name=name)])
            else:
                # If no stand-in would do, the fault may lie elsewhere on the line, and the first error shows it best.
                final = next((first_errors[name] for name in suspects if name in first_errors), error)
                if unset := ", ".join(real.stand_ins):
                    final.args = (f"{final}\nThese variables are unset, and got stand-ins that may not fit: {unset}",)
                raise final from None


def with_helper_modules(spec: ServerSpec, helpers: HelperModules | None = None) -> Bootable:
    return (helpers or _helpers_for(spec)).supplying(spec, partial(_boot_once, own_modules=spec.modules))


def _helpers_for(spec: ServerSpec) -> HelperModules:
    """This machine's modules are not for a container's nginx."""
    if spec.origin.root:
        return HelperModules([])
    return HelperModules(loading.installed_modules(spec.nginx.module_folders()))


def _boot_once(spec: ServerSpec, own_modules: Sequence[Path]) -> Bootable:
    with boot(spec) as server:
        remarks = list(server.conf.remarks)
        if server.conf.gaps and (template := languages.description(server.conf)):
            remarks.append(f"{template}. Hunt the file that it is rendered to.")
        if loaded := [module.name for module in spec.modules if module not in own_modules]:
            remarks.append(f"Loaded, since the conf needs them and does not load them itself: {', '.join(loaded)}.")
        return Bootable(spec, remarks, server.conf.gaps)


def _stand_ins_on_its_line(error: ProberError, stand_ins: Mapping[str, StandIn]) -> list[str]:
    """Their variables. One whose value nginx quotes comes first."""
    if not isinstance(error, BootFailed) or isinstance(error, UnknownName):
        return []
    said = f"{error}\n"
    names = []
    for name, stand_in in stand_ins.items():
        if any(f" in {file}:{line}\n" in said for file, line in stand_in.places):
            names.append(name)
    return sorted(names, key=lambda name: f'{stand_ins[name].guesses[0]}"' not in said)


def _undefined_variable(error: ProberError, real: RealConf) -> str | None:
    """In a whole conf, it is a mistake or a module's."""
    if isinstance(error, UnknownName) and error.is_variable and real.is_incomplete and not package_of(error.name):
        return error.name
    return None
