"""Configures and compiles one recipe, in a folder of the cache that the next build of it starts from.

    work/nginx/      a copy of nginx's sources, with `objs`
    work/modules/N/  a copy of each module's folder
    work/flags       our flags for the compiler

Only `work` can be changed by the build. Our own records lie beside it.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from proberlib.building import failures
from proberlib.building.cache import Cache, digest
from proberlib.building.configure import Configure
from proberlib.building.folder import PLAIN_WORD, Mirror, config_text, project_around
from proberlib.building.objects import ObjectFiles
from proberlib.building.recipe import BuildFailed, Recipe
from proberlib.building.shell import BuildShell, Said, toolchain, variables_read_by
from proberlib.building.sources import is_ndk
from proberlib.process.folders import remove_folder

# Whole stacks and true lines. A warning must not stop the build, whatever the module's own flags say.
_FLAGS = ("-g", "-Og", "-fno-omit-frame-pointer", "-fno-lto", "-w", "-MMD")
# Writing the rules for nginx's own sources would take half of the time.
_ONLY_THE_MODULE = "CORE_SRCS= HTTP_SRCS= MAIL_SRCS= STREAM_SRCS= MISC_SRCS= DYNAMIC_MODULES=$prober_files"
# As the linker's --trace prints it.
_LINKED_FILE = re.compile(r"^(\S+\.[ao])(?:\(.*\))?$", re.MULTILINE)
_OF_NGINX = ("auto", "src")


class NeedsStaticBuild(BuildFailed):
    """The message says why."""


class Product(NamedTuple):
    files: list[Path]
    module_names: list[str]
    other_inputs: Sequence[Path] = ()
    """The files that the build read outside its copies, and that `Workshop.contents` therefore does not cover."""


class Workshop:
    def __init__(self, recipe: Recipe, environment: Mapping[str, str], cache: Cache, entry: Path) -> None:
        self._recipe, self._environment, self._cache, self._entry = recipe, environment, cache, entry
        self.work = entry / "work"
        self.log = entry / "build.log"
        self.shell = BuildShell(recipe, environment, self.work, self.log)
        self._tree = self.work / "nginx"
        self._objects = ObjectFiles(self._tree, entry / "objects.json")
        self._nginx = Mirror(recipe.sources, cache.folder, only=_OF_NGINX)
        self._modules = {one: Mirror(project_around(one), cache.folder) for one in (*recipe.earlier, recipe.folder)}
        self._copies: dict[Path, Path] = {}
        """The copy of each module's folder, and of the project around it."""

    def contents(self) -> str:
        """A digest of the files and variables that a build would start from now."""
        variables = variables_read_by(list(self._modules), self._environment)
        return digest(variables, [mirror.contents() for mirror in (self._nginx, *self._modules.values())])

    def build(self, jobs: int) -> Product:
        """Raises BuildFailed, NeedsStaticBuild."""
        self.log.write_text("")
        product = self._configure()
        if not self._recipe.is_static and self._nginx.is_changed_in(self._tree):
            raise NeedsStaticBuild("its `config` changes nginx's own sources")
        if not product.module_names:
            return Product([], [])
        # `configure` wrote these anew. Their contents decide what is compiled again, and their times must not.
        for generated in (self._tree / "objs").glob("*.[ch]"):
            os.utime(generated, (0, 0), follow_symlinks=False)
        self._objects.delete_outdated()
        for file in product.files:
            file.unlink(missing_ok=True)
        targets = [str(file.relative_to(self._tree)) for file in product.files]
        said = self.shell.run(["make", "-f", "objs/Makefile", f"-j{jobs}", *targets], self._tree)
        self._objects.record()
        if not (said.succeeded or self._recipe.is_static) and "recompile with -fPIC" in said.output:
            raise NeedsStaticBuild("it links code that was compiled without -fPIC")
        if not said.succeeded:
            raise self._failure(failures.of_make(self._as_the_user_knows(said.output), self._recipe.folder))
        linked = {(self._tree / name).resolve() for name in _LINKED_FILE.findall(said.output)}
        others = [path for path in self._objects.inputs() | linked if not path.is_relative_to(self.work)]
        return product._replace(other_inputs=sorted(others))

    def _configure(self) -> Product:
        said = self._run_configure("ADDON" if self._recipe.is_static else "DYNAMIC")
        if said.succeeded and (product := self._declared()).module_names:
            return product
        tests = (self._tree / "objs" / "autoconf.err").read_text(errors="replace")
        # A `config` may refuse a dynamic build, or declare nothing for one. What it declares otherwise is converted.
        asks_for_the_kind = re.search(r"DYNAMIC|ADDON\b", config_text(self._recipe.folder))
        if asks_for_the_kind and not self._recipe.is_static and self._run_configure("ADDON").succeeded:
            return self._declared()
        if said.succeeded:
            return Product([], [])
        raise self._failure(failures.of_configure(self._as_the_user_knows(said.output), tests, self._recipe.folder))

    def _run_configure(self, link: str) -> Said:
        for name in _OF_NGINX:
            remove_folder(str(self._tree / name))
        remove_folder(str(self.work / "modules"))
        self._nginx.copy_to(self._tree)
        addons = []
        for number, (folder, mirror) in enumerate(self._modules.items()):
            self._copies[mirror.folder] = mirror.copy_among_neighbours(self.work / "modules" / str(number))
            self._copies[folder] = self._copies[mirror.folder] / folder.relative_to(mirror.folder)
            addons.append(self._word(self._copies[folder]))
        (self._tree / "objs" / "declared").unlink(missing_ok=True)
        self._write_flags()

        before_makefile = f'CFLAGS="$CFLAGS @{self._word(self.work / "flags")}"\nCORE_LINK="$CORE_LINK -Wl,--trace"'
        if not self._recipe.is_static:
            before_makefile += f"\n{_ONLY_THE_MODULE}"
        if self._recipe.has_asan:
            before_makefile += '\nCORE_LINK="$CORE_LINK -fsanitize=address"'
        variables = {"prober_folders": " ".join(addons), "prober_link": link}
        depends_on = [self._nginx.contents(), toolchain(self._environment)]
        return Configure(self._recipe, self.shell, self._tree, self._cache, depends_on).run(variables, before_makefile)

    def _declared(self) -> Product:
        declared = self._tree / "objs" / "declared"
        if not declared.exists():
            raise self._failure("its `config` ends `configure` with `exit 0`, before there is a Makefile")
        files, _, names = declared.read_text(errors="replace").partition("\n")
        if self._recipe.is_static:
            program = "angie" if self._recipe.nginx.flavor == "angie" else "nginx"
            return Product([self._tree / "objs" / program], names.split())
        return Product([self._tree / "objs" / f"{name}.so" for name in files.split()], names.split())

    def _word(self, path: Path) -> str:
        """A path below `work`, in a form that neither `configure` nor `make` needs to quote."""
        if PLAIN_WORD.fullmatch(str(path)):
            return str(path)
        return os.path.relpath(path, self._tree)

    def _write_flags(self) -> None:
        """They come last, and so overrule the module's own. The caller's CFLAGS overrule them in turn."""
        flags = [*_FLAGS, *(f"-fdebug-prefix-map={old}={new}" for old, new in self._true_names())]
        if self._recipe.has_asan:
            flags.append("-fsanitize=address")
        # NDK serves modules that it was not configured with, so it needs all of its optional parts.
        if is_ndk(self._recipe.folder):
            flags.append("-DNDK_ALL")
        escaped = [re.sub(r"""[\s'"\\]""", r"\\\g<0>", flag) for flag in flags]
        text = "\n".join([*escaped, self._environment.get("CFLAGS", "")])
        (self.work / "flags").write_text(text, errors="surrogateescape")

    def _true_names(self) -> list[tuple[str, str]]:
        """The debug information is to read as if the compiler had run in the module's folder. The last match wins."""
        names = [
            (str(self._tree), self._nameable(self._recipe.folder)),
            (f"{self._tree}/", f"{self._tree}/"),
            ("objs/", f"{self._nameable(self._tree)}/objs/"),
        ]
        for part in sorted((self._tree / "src").iterdir()):
            names.append((f"src/{part.name}/", f"{self._nameable(self._recipe.sources)}/src/{part.name}/"))
        for folder, copy in self._copies.items():
            true_name = "." if folder == self._recipe.folder else self._nameable(folder)
            names += [(str(copy), true_name), (os.path.relpath(copy, self._tree), true_name)]
        return names

    def _nameable(self, folder: Path) -> str:
        """The compiler would split its flag at a `=` in the path, so such a folder is named through a link."""
        if "=" not in str(folder):
            return str(folder)
        link = self._entry / f"link-{digest(folder)}"
        if not link.is_symlink():
            link.symlink_to(folder)
        return str(link)

    def _as_the_user_knows(self, output: str) -> str:
        """With the paths of the real files, in place of those of our copies."""
        output = re.sub(rf"{re.escape(str(self._tree))}(?!/)", lambda _: str(Path.cwd()), output)
        for folder, copy in reversed(self._copies.items()):
            output = output.replace(f"{self._word(copy)}/", failures.shown(folder, as_prefix=True))
            output = output.replace(self._word(copy), failures.shown(folder))
        return output

    def _failure(self, why: str) -> BuildFailed:
        return failures.failure(self._recipe, f"{why}\nthe whole output is in {shlex.quote(str(self.log))}")
