"""Runs nginx's own `configure` in two halves, of which the first is cached.

The first half tries the compiler and the system, takes most of the time, and knows nothing of modules. All that it
leaves behind is two headers and the shell's variables. The second half starts from those, reads the modules' `config`
files through `addons.sh`, and writes the Makefile.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from proberlib.building.arguments import configure_arguments
from proberlib.building.cache import Cache, digest
from proberlib.building.recipe import BuildFailed, Recipe
from proberlib.building.shell import BuildShell, Said
from proberlib.building.sources import configure_script

_ADDONS = Path(__file__).with_name("addons.sh")
_READS_MODULES, _WRITES_MAKEFILE = "\n. auto/modules\n", "\n. auto/make\n"
_HEADERS = ("ngx_auto_config.h", "ngx_auto_headers.h")
_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL", "SHELLOPTS", "BASHOPTS", "PIPESTATUS", "POSIXLY_CORRECT")


class Configure:
    def __init__(self, recipe: Recipe, shell: BuildShell, tree: Path, cache: Cache, depends_on: object) -> None:
        """`tree` is the copy of nginx's sources. The first half runs again if `depends_on` changes."""
        self._recipe, self._shell, self._tree, self._cache = recipe, shell, tree, cache
        script = configure_script(recipe.sources)
        self._first_half, middle, rest = script.read_text(errors="surrogateescape").partition(_READS_MODULES)
        self._second_half = middle + rest
        if _WRITES_MAKEFILE not in rest:
            raise BuildFailed(f"{script} is not nginx's `configure`; name the right sources with --nginx-src")
        self._arguments = configure_arguments(recipe)
        self._entry_name = f"configure-{digest(self._arguments, depends_on, os.uname().release)}"

    def run(self, variables: Mapping[str, str], before_makefile: str) -> Said:
        """`variables` are for `addons.sh`. `before_makefile` is shell code."""
        (self._tree / "objs").mkdir(exist_ok=True)
        (self._tree / "objs" / "autoconf.err").write_text("")
        with self._cache.changing(self._entry_name) as entry:
            if not (entry / "variables").exists():
                said = self._run_first_half(entry)
                if not said.succeeded:
                    return said
        for name in _HEADERS:
            shutil.copyfile(entry / name, self._tree / "objs" / name)
        (self._tree / "addons").mkdir(exist_ok=True)
        shutil.copyfile(_ADDONS, self._tree / "addons" / "config")

        state = {**json.loads((entry / "variables").read_bytes()), **variables}
        state["NGX_ADDONS" if self._recipe.is_static else "DYNAMIC_ADDONS"] = "./addons"
        assignments = "".join(f"{name}={shlex.quote(value)}\n" for name, value in state.items())
        rest = self._second_half.replace(_WRITES_MAKEFILE, f"\n{before_makefile}{_WRITES_MAKEFILE}")
        return self._run(assignments + rest, [])

    def _run_first_half(self, entry: Path) -> Said:
        said = self._run(f"set -a\n{self._first_half}\nenv -0 >objs/variables\n", self._arguments)
        if not said.succeeded:
            return said
        # The caller's own variables may hold secrets, and the next caller's may differ.
        scripts = [path for path in (self._tree / "auto").rglob("*") if path.is_file()]
        text = "\n".join([self._first_half, *(path.read_text(errors="replace") for path in scripts)])
        assigned = set(re.findall(r"(\w+)=", text))
        state = {}
        for line in (self._tree / "objs" / "variables").read_bytes().split(b"\0")[:-1]:
            name, _, value = os.fsdecode(line).partition("=")
            if name not in _OF_THE_SHELL and (name in assigned or name not in self._shell.environment):
                state[name] = value
        (self._tree / "objs" / "variables").unlink()
        for name in _HEADERS:
            shutil.copyfile(self._tree / "objs" / name, entry / name)
        (entry / "variables.new").write_text(json.dumps(state))
        (entry / "variables.new").rename(entry / "variables")
        return said

    def _run(self, script: str, arguments: list[str]) -> Said:
        (self._tree / "configure").write_text(script, errors="surrogateescape")
        return self._shell.run_script(Path("./configure"), arguments, self._tree)
