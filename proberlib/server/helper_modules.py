"""Loads the installed modules that a conf needs but does not load, such as echo, Lua or stream.

nginx itself says what it lacks, so a conf is booted, and booted again with the module that defines the unknown name.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from proberlib.building.installed import exporter_of
from proberlib.probe.directives import directives_of
from proberlib.server.binary import file_holds
from proberlib.server.boot_errors import MisplacedDirective, UnknownName, UnknownSymbol
from proberlib.server.spec import ServerSpec

T = TypeVar("T")

# Debian's package for the names that confs and suites use most.
_PACKAGES = {
    r"echo(_\w+)?": "libnginx-mod-http-echo",
    r"\w+_by_lua\w*|lua_\w+": "libnginx-mod-http-lua",
    r"more_\w+": "libnginx-mod-http-headers-more-filter",
    r"set_(unescape_uri|escape_uri|quote_\w+|md5|sha1)": "libnginx-mod-http-set-misc",
    r"memc_\w+": "libnginx-mod-http-memc",
    r"srcache_\w+": "libnginx-mod-http-srcache-filter",
    r"stream": "libnginx-mod-stream",
    r"mail": "libnginx-mod-mail",
    r"rtmp(_\w+)?": "libnginx-mod-rtmp",
    r"nchan_\w+": "libnginx-mod-nchan",
    r"js_\w+": "libnginx-mod-http-js",
    r"perl(_\w+)?": "libnginx-mod-http-perl",
    r"brotli_static": "libnginx-mod-http-brotli-static",
    r"brotli(_\w+)?": "libnginx-mod-http-brotli-filter",
    r"geoip2(_\w+)?": "libnginx-mod-http-geoip2",
    r"geoip_\w+": "libnginx-mod-http-geoip",
    r"image_filter\w*": "libnginx-mod-http-image-filter",
    r"xslt_\w+": "libnginx-mod-http-xslt-filter",
    r"modsecurity\w*": "libnginx-mod-http-modsecurity",
    r"fancyindex\w*": "libnginx-mod-http-fancyindex",
    r"dav_ext_\w+": "libnginx-mod-http-dav-ext",
    r"auth_pam\w*": "libnginx-mod-http-auth-pam",
    r"subs_filter\w*": "libnginx-mod-http-subs-filter",
    r"\w+_cache_purge": "libnginx-mod-http-cache-purge",
    r"upload_progress\w*|(track|report)_uploads": "libnginx-mod-http-uploadprogress",
}


def package_of(name: str) -> str | None:
    """The Debian package whose module defines that directive or variable."""
    return next((package for pattern, package in _PACKAGES.items() if re.fullmatch(pattern, name)), None)


class HelperModules:
    def __init__(self, installed: Sequence[Path]) -> None:
        self._installed = installed
        self._definers: dict[str, list[Path]] = {}
        """The modules of each name that an earlier conf lacked. They spare later confs a boot."""
        self._bases: list[Path] = []
        """Those that other helpers are built upon, such as NDK."""

    def supplying(self, spec: ServerSpec, attempt: Callable[[ServerSpec], T]) -> T:
        """Call `attempt`, and again with more modules for as long as its server lacks one that is installed."""
        words = set(re.findall(r"\w+", re.sub(r"#.*", "", spec.conf_text or "")))
        wanted = [module for name, modules in self._definers.items() if name in words for module in modules]
        while True:
            supplied = _with_helpers(spec, [*self._bases, *sorted(wanted)]) if wanted else spec
            try:
                return attempt(supplied)
            except (UnknownName, MisplacedDirective) as error:
                # njs, for one, has a module for http and another for stream, which share the names of their directives.
                if not (definer := _definer_of(error, self._all_but(supplied.modules))):
                    raise
                self._definers.setdefault(error.name, []).append(definer)
                wanted.append(definer)
            except UnknownSymbol as error:
                if not (wanted and (base := exporter_of(error.name, self._all_but(self._bases)))):
                    raise
                self._bases.insert(0, base)

    def _all_but(self, modules: Sequence[Path]) -> list[Path]:
        names = {module.name for module in modules}
        return [module for module in self._installed if module.name not in names]


def _definer_of(error: UnknownName | MisplacedDirective, modules: Iterable[Path]) -> Path | None:
    for module in modules:
        if isinstance(error, UnknownName) and error.is_variable:
            if file_holds(module, os.fsencode(f"\0{error.name}\0")):
                return module
        elif any(directive.name == error.name for directive in directives_of(module)):
            return module
    return None


def _with_helpers(spec: ServerSpec, wanted: list[Path]) -> ServerSpec:
    """What others are built upon stays first, and the user's own modules stay last."""
    loaded = {module.name for module in spec.modules}
    helpers = [module for module in dict.fromkeys(wanted) if module.name not in loaded]
    if not helpers:
        return spec
    bases = [module for module in spec.modules if module in spec.helper_modules]
    environment = with_unpacked_folders(spec.context.env, [module.parent for module in helpers])
    return replace(
        spec,
        modules=list(dict.fromkeys([*bases, *helpers, *spec.modules])),
        helper_modules=[*spec.helper_modules, *helpers],
        context=replace(spec.context, env=environment),
    )


def with_unpacked_folders(variables: Mapping[str, str], module_folders: Iterable[Path]) -> dict[str, str]:
    """A package that was only unpacked has its libraries and its Lua code under a root of its own."""
    environment = dict(variables)
    for folder in module_folders:
        root, marker, rest = str(folder).rpartition("/usr/lib/nginx/modules")
        if rest or not (root and marker):
            continue
        libraries = [*Path(root).glob("usr/lib/*-linux-*"), *Path(root).glob("lib/*-linux-*")]
        folders = [*environment.get("LD_LIBRARY_PATH", "").split(os.pathsep), *map(str, libraries)]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
        code = {
            "LUA_PATH": [f"{root}/usr/share/lua/5.1/?.lua"],
            "LUA_CPATH": [f"{at}/lua/5.1/?.so" for at in libraries],
        }
        for name, patterns in code.items():
            for pattern in patterns:
                if pattern not in environment.get(name, ""):
                    # An empty entry stands for Lua's default.
                    environment[name] = f"{environment.get(name, ';')};{pattern}"
    return environment
