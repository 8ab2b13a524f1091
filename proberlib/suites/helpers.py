"""Loads the installed modules that a block needs beside the user's own, such as echo or Lua.

nginx itself says what it lacks, so a block is booted, and booted again with the module that defines the unknown name.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from proberlib.building import loading
from proberlib.building.built import origin_of
from proberlib.probe.directives import directives_of
from proberlib.server.binary import file_holds
from proberlib.server.boot_errors import UnknownName, UnknownSymbol
from proberlib.server.spec import ServerSpec
from proberlib.suites.block import Skip

T = TypeVar("T")

# Debian's package for the names that suites use most.
_PACKAGES = {
    r"echo(_\w+)?": "libnginx-mod-http-echo",
    r"\w+_by_lua\w*|lua_\w+": "libnginx-mod-http-lua",
    r"more_\w+": "libnginx-mod-http-headers-more-filter",
    r"set_(unescape_uri|escape_uri|quote_\w+|md5|sha1)": "libnginx-mod-http-set-misc",
    r"memc_\w+": "libnginx-mod-http-memc",
    r"srcache_\w+": "libnginx-mod-http-srcache-filter",
    r"stream": "libnginx-mod-stream",
}


class HelperModules:
    def __init__(self, base: ServerSpec) -> None:
        # Without a module that we built, an installed copy could stand in for the one that the user forgot to load.
        self._is_wanted = any(map(origin_of, [base.nginx.path, *base.modules]))
        self._installed: list[Path] = []
        if self._is_wanted:
            self._installed = loading.installed_modules(base.nginx.module_folders())
        self._definers: dict[str, Path] = {}
        """The module of each name that an earlier block lacked. It spares later blocks a boot."""
        self._bases: list[Path] = []
        """Those that other helpers are built upon, such as NDK."""

    def supplying(self, spec: ServerSpec, hunt: Callable[[ServerSpec], T]) -> T:
        """Call `hunt`, and again with more modules for as long as its server lacks one that is installed."""
        words = set(re.findall(r"\w+", re.sub(r"#.*", "", spec.conf_text or "")))
        wanted = [module for name, module in self._definers.items() if name in words]
        while True:
            supplied = _with_helpers(spec, [*self._bases, *sorted(wanted)]) if wanted else spec
            try:
                return hunt(supplied)
            except UnknownName as error:
                if not (definer := _definer_of(error, self._all_but(supplied.modules))):
                    self._name_the_package(error)
                    raise
                self._definers[error.name] = definer
                wanted.append(definer)
            except UnknownSymbol as error:
                if not (wanted and (base := loading.exporter_of(error.name, self._all_but(self._bases)))):
                    raise
                self._bases.insert(0, base)

    def _name_the_package(self, unknown: UnknownName) -> None:
        """Raises Skip if we know which package would have supplied it."""
        for pattern, package in _PACKAGES.items():
            if self._is_wanted and re.fullmatch(pattern, unknown.name):
                raise Skip(f"it needs a module that is not installed ({package}, or --load): {unknown.gist}")

    def _all_but(self, modules: Sequence[Path]) -> list[Path]:
        names = {module.name for module in modules}
        return [module for module in self._installed if module.name not in names]


def _definer_of(unknown: UnknownName, modules: Sequence[Path]) -> Path | None:
    for module in modules:
        if unknown.is_variable:
            if file_holds(module, os.fsencode(f"\0{unknown.name}\0")):
                return module
        elif any(directive.name == unknown.name for directive in directives_of(module)):
            return module
    return None


def _with_helpers(spec: ServerSpec, wanted: list[Path]) -> ServerSpec:
    """What others are built upon stays first, and the user's own modules stay last."""
    loaded = {module.name for module in spec.modules}
    helpers = [module for module in dict.fromkeys(wanted) if module.name not in loaded]
    if not helpers:
        return spec
    bases = [module for module in spec.modules if module in spec.helper_modules]
    environment = dict(spec.context.env)
    for module in helpers:
        _add_unpacked_folders(environment, module)
    return replace(
        spec,
        modules=list(dict.fromkeys([*bases, *helpers, *spec.modules])),
        helper_modules=[*spec.helper_modules, *helpers],
        context=replace(spec.context, env=environment),
    )


def _add_unpacked_folders(environment: dict[str, str], module: Path) -> None:
    """A package that was only unpacked has its libraries and its Lua code under a root of its own."""
    root, marker, _ = str(module).rpartition("/usr/lib/nginx/modules/")
    if not (root and marker):
        return
    libraries = [*Path(root).glob("usr/lib/*-linux-*"), *Path(root).glob("lib/*-linux-*")]
    folders = [*environment.get("LD_LIBRARY_PATH", "").split(os.pathsep), *map(str, libraries)]
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    lua = f"{root}/usr/share/lua/5.1/?.lua"
    if lua not in environment.get("LUA_PATH", ""):
        # An empty entry stands for Lua's default.
        environment["LUA_PATH"] = f"{environment.get('LUA_PATH', ';')};{lua}"
