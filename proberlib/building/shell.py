"""Runs the commands of a build: confined to one folder, without a network, and bounded in time and memory."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from proberlib.building.cache import file_digest
from proberlib.building.folder import config_text
from proberlib.building.recipe import BuildFailed, Recipe
from proberlib.process.bounded import run_within
from proberlib.process.confinement import Confinement
from proberlib.process.limits import Limits
from proberlib.text import format_duration, format_size

MAX_SECONDS = 1800
MAX_MEMORY = 4 << 30
_OF_THE_COMPILER = ("CC", "CFLAGS", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "PKG_CONFIG_PATH")
# These are meant for the caller's own nginx, shell or make.
_NOT_INHERITED = ("LD_PRELOAD", "BASH_ENV", "ENV", "CDPATH", "PWD", "OLDPWD", "MAKEFLAGS", "MFLAGS", "MAKELEVEL")
_OF_NO_BEARING = ("PATH", "HOME", "TMPDIR", "_", "SHLVL", *_NOT_INHERITED)
_SYSTEM_HEADERS = (Path("/usr/include"), Path("/usr/local/include"))
# Where distributions put LuaJIT's headers. The Lua modules look only for an older version by themselves.
_LUAJIT = Path("/usr/include/luajit-2.1")


class Said(NamedTuple):
    succeeded: bool
    output: str


def find_compiler(environment: Mapping[str, str]) -> Path:
    """Raises BuildFailed if it or `make` is missing."""
    _find_program("make", environment)
    return _find_program([*environment.get("CC", "").split(), "cc"][0], environment)


def _find_program(name: str, environment: Mapping[str, str]) -> Path:
    if found := shutil.which(name, path=environment.get("PATH", os.defpath)):
        return Path(found).resolve()
    cure = "run `apt-get install build-essential`, or `dnf install gcc gcc-c++ make`"
    raise BuildFailed(f"`{name}` is needed to build a module; {cure}")


def toolchain(environment: Mapping[str, str]) -> list[object]:
    """What a build depends on beside its files: the compiler, its variables, the installed libraries and our code."""
    compiler = find_compiler(environment)
    headers = [sorted(os.listdir(folder)) for folder in _SYSTEM_HEADERS if folder.is_dir()]
    variables = [environment.get(name) for name in _OF_THE_COMPILER]
    ours = [file_digest(path) for path in sorted(Path(__file__).parent.iterdir()) if path.suffix in (".py", ".sh")]
    return [compiler, compiler.stat().st_size, compiler.stat().st_mtime_ns, variables, headers, ours]


def variables_read_by(folders: Sequence[Path], environment: Mapping[str, str]) -> dict[str, str]:
    """Those that a `config` mentions, such as LUAJIT_INC."""
    words = {word for folder in folders for word in re.findall(r"\w+", config_text(folder))}
    return {name: environment[name] for name in sorted(words - set(_OF_NO_BEARING)) if name in environment}


class BuildShell:
    def __init__(self, recipe: Recipe, environment: Mapping[str, str], work: Path, log: Path) -> None:
        """Its commands can change only `work`. What they print is added to `log`."""
        self._work, self._log = work, log
        self.environment = {name: value for name, value in environment.items() if name not in _NOT_INHERITED}
        self.environment.update(TMPDIR=str(work / "tmp"), LC_ALL="C", CCACHE_DISABLE="1")
        if _LUAJIT.is_dir() and not {"LUAJIT_INC", "LUAJIT_LIB"} & environment.keys():
            self.environment.update(LUAJIT_INC=str(_LUAJIT), LUAJIT_LIB="/usr/lib")
        for root in recipe.library_roots:
            self._add_folders("CPATH", [*root.glob("usr/include"), *root.glob("usr/include/*-linux-*")])
            self._add_folders("LIBRARY_PATH", list(root.glob("usr/lib/*-linux-*")))

    def _add_folders(self, variable: str, folders: Sequence[Path]) -> None:
        if folders:
            self.environment[variable] = os.pathsep.join(
                filter(None, [self.environment.get(variable), *map(str, folders)])
            )

    def run_script(self, script: Path, arguments: Sequence[str], cwd: Path) -> Said:
        # Some `config` files work only where sh is bash.
        if shutil.which("bash", path=self.environment.get("PATH", os.defpath)):
            return self.run(["bash", "--posix", str(script), *arguments], cwd)
        return self.run(["sh", str(script), *arguments], cwd)

    def run(self, command: Sequence[str], cwd: Path) -> Said:
        """Raises BuildFailed if it goes over a limit."""
        (self._work / "tmp").mkdir(exist_ok=True)
        done = run_within(
            Limits(MAX_SECONDS, MAX_MEMORY, "watchdog", measures_peak=False),
            ["sh", "-c", 'exec "$@" 2>&1', "sh", *command],
            env=self.environment,
            cwd=cwd,
            plan=Confinement(own=[self._work], is_sealed=True).plan(),
        )
        with self._log.open("a", errors="backslashreplace") as log:
            log.write(f"$ {shlex.join(command)}\n{done.stdout}\n")
        if done.status == "timeout":
            raise BuildFailed(f"the build took more than {format_duration(MAX_SECONDS)}; see {self._log}")
        if done.out_of_memory:
            raise BuildFailed(f"the build took more than {format_size(MAX_MEMORY)} of memory; see {self._log}")
        if done.signal:
            return Said(False, f"{done.stdout}\n{command[0]} was killed by {done.signal}")
        return Said(not done.failed, done.stdout)
