"""Finding an nginx binary, and what it says about its own build."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import sh

from proberlib.errors import ProberError

# The shell harness's defaults, which name the build folder under PROBER_ROOT.
DEFAULT_FLAVOR = "nginx"
DEFAULT_VERSION = "1.31.3"

_SYSTEM_FOLDERS = ("/usr/sbin", "/usr/local/sbin", "/usr/local/nginx/sbin", os.path.join(sys.prefix, "bin"))
_INSTALL_HINT = "install one (`apt-get install nginx`), or name it with --nginx or PROBER_NGINX"


@dataclass(frozen=True)
class Nginx:
    path: Path
    flavor: str
    version: str
    configured: Mapping[str, str]
    """The arguments of `configure`: `--pid-path=/run/nginx.pid` is {"pid-path": "/run/nginx.pid"}."""

    def is_at_least(self, *version: int) -> bool:
        # Angie began as nginx 1.23 and counts its own versions from 1.0.
        return self.flavor == "angie" or tuple(map(int, re.findall(r"\d+", self.version)[:3])) >= version

    def module_folders(self) -> list[Path]:
        """Where its dynamic modules may be: beside it, as in a source build, or where its package put them."""
        real = self.path.resolve()
        packaged = real.parent.parent / "lib" / self.flavor / "modules"
        configured = Path(self.configured.get("prefix", "/"), self.configured.get("modules-path", "modules"))
        return [folder for folder in dict.fromkeys([real.parent, packaged, configured]) if folder.is_dir()]


def program_name(flavor: str | None) -> str:
    return "angie" if flavor == "angie" else "nginx"


def build_folder(variables: Mapping[str, str], flavor: str | None, version: str | None) -> Path | None:
    """The source build that PROBER_BUILD or PROBER_ROOT names, or that lies under the current directory."""
    if variables.get("PROBER_BUILD"):
        return Path(variables["PROBER_BUILD"]).absolute()
    root = variables.get("PROBER_ROOT")
    folder = Path(root or ".", ".build", f"{flavor or DEFAULT_FLAVOR}-{version or DEFAULT_VERSION}").absolute()
    return folder if root or folder.is_dir() else None


def find_nginx(
    named: str | os.PathLike[str] | None = None,
    variables: Mapping[str, str] = os.environ,
    flavor: str | None = None,
    version: str | None = None,
) -> Nginx:
    """The one that was named, else PROBER_NGINX, else the source build's, else the system's."""
    named = named or variables.get("PROBER_NGINX")
    program = program_name(flavor)
    if not named and (build := build_folder(variables, flavor, version)):
        named = build / "objs" / program
        if flavor is None and not named.exists() and named.with_name("angie").exists():
            named = named.with_name("angie")
    if named:
        found = shutil.which(os.fspath(named))
        if not found:
            raise ProberError(f"no executable server binary at {named}")
    else:
        found = shutil.which(program, path=os.pathsep.join([variables.get("PATH", os.defpath), *_SYSTEM_FOLDERS]))
        if not found:
            raise ProberError(f"no {program} found: {_INSTALL_HINT}")
    return _inspect(Path(found).absolute(), os.stat(found).st_mtime_ns)


@cache
def _inspect(path: Path, _modified: int) -> Nginx:
    try:
        said = sh.Command(str(path))("-V", _err_to_out=True, _tty_out=False, _timeout=30, _ok_code=[*range(-64, 256)])
    except (sh.ForkException, sh.TimeoutException) as error:
        raise ProberError(f"cannot run {path}: {str(error).strip().splitlines()[-1:] or 'timed out'}") from None
    banner = re.search(r"^(\w+) version: .*?/(\S+)", said, re.MULTILINE)
    if not banner:
        raise ProberError(f"{path} is not an nginx; with -V it said: {said.strip()[:300]!r}")
    configured = dict(re.findall(r" --([\w-]+)(?:=('[^']*'|\S*))?", said.partition("configure arguments:")[2]))
    return Nginx(path, banner[1].lower(), banner[2], {name: value.strip("'") for name, value in configured.items()})
