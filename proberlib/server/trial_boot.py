"""Boots a conf until nginx accepts it, and supplies each time what nginx says that it lacks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from proberlib.building.installed import installed_modules
from proberlib.conf import definitions, languages, versions
from proberlib.conf.envsubst import StandIn, may_be_secret
from proberlib.conf.prepare import Edit
from proberlib.conf.real import RealConf
from proberlib.errors import ProberError, UsageError
from proberlib.server import configure
from proberlib.server.boot import boot
from proberlib.server.boot_errors import BootFailed, SmallBucket, UnknownName
from proberlib.server.helper_modules import HelperModules, package_of
from proberlib.server.spec import ServerSpec


class Bootable(NamedTuple):
    spec: ServerSpec
    remarks: Sequence[str] = ()
    """What was supplied, or taken to mean something else."""
    gaps: Sequence[str] = ()
    """The parts of the conf that are missing, and that may hold the code which leaks."""


def made_bootable(spec: ServerSpec) -> Bootable:
    """For a real conf. Raises nginx's error if there is nothing more to supply."""
    mender = _Mender()
    helpers = _helpers_for(spec)
    while True:
        try:
            return with_helper_modules(spec, helpers)
        except ProberError as error:
            spec = mender.mended(spec, error)


def secrets_in(spec: ServerSpec) -> dict[str, str]:
    """Those of the environment's variables that a template takes, and that may be secret."""
    secrets = {name: value for name, value in spec.origin.variables.items() if may_be_secret(name, value)}
    if not (secrets and spec.conf_file):
        return {}
    taken = RealConf(spec.conf_file, spec.origin, configure.configured_for(spec.nginx)).taken
    return {name: secrets[name] for name in taken if name in secrets}


class _Mender:
    """No cure is tried twice, so the boots come to an end."""

    def __init__(self) -> None:
        self._supplied: set[str] = set()
        self._first_errors: dict[str, ProberError] = {}
        """For a template's variable, what nginx said of its first stand-in."""

    def mended(self, spec: ServerSpec, error: ProberError) -> ServerSpec:
        assert spec.conf_file
        real = RealConf(spec.conf_file, spec.origin, configure.configured_for(spec.nginx))
        if template := languages.description(real.conf):
            cure = "Hunt the file that it is rendered to, or the output of `nginx -T` where that is installed."
            raise UsageError(f"{template}\nnginx cannot load that. {cure}\n{error}") from None
        if edit := self._edit_for(error, real):
            return replace(spec, edits=[*spec.edits, edit])

        suspects = _stand_ins_on_its_line(error, real.stand_ins)
        for name in suspects:
            if len(real.stand_ins[name].guesses) > 1:
                self._first_errors.setdefault(name, error)
                refusals = {**spec.origin.refusals, name: spec.origin.refusals.get(name, 0) + 1}
                return replace(spec, origin=replace(spec.origin, refusals=refusals))
        # If no stand-in would do, the fault may lie elsewhere on the line, and the first error shows it best.
        error = next((self._first_errors[name] for name in suspects if name in self._first_errors), error)
        if unset := ", ".join(real.stand_ins):
            error.args = (f"{error}\nThese variables are unset, and got stand-ins that may not fit: {unset}",)
        raise error from None

    def _edit_for(self, error: ProberError, real: RealConf) -> Edit | None:
        if not isinstance(error, SmallBucket | UnknownName) or error.name in self._supplied:
            return None
        self._supplied.add(error.name)
        if isinstance(error, SmallBucket):
            return partial(definitions.enlarge_bucket, name=error.name)
        # In a whole conf, an unknown variable is a mistake or a module's.
        if error.is_variable and real.is_incomplete and not (package_of(error.name) or versions.first_with(error.name)):
            return partial(definitions.supply_variable, name=error.name)
        return None


def with_helper_modules(spec: ServerSpec, helpers: HelperModules | None = None) -> Bootable:
    return (helpers or _helpers_for(spec)).supplying(spec, partial(_boot_once, own_modules=spec.modules))


def _helpers_for(spec: ServerSpec) -> HelperModules:
    """This machine's modules are not for a container's nginx."""
    if spec.origin.root:
        return HelperModules([])
    return HelperModules(installed_modules(spec.nginx.module_folders()))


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
