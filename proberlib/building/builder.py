"""From the folders that the user names to the files that nginx loads, building only what the cache lacks.

A module is built as a dynamic one, which needs only nginx's headers. Where nginx cannot load that and its whole sources
are at hand, nginx itself is built again with the module in it.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from proberlib.building import arguments, failures, loading, sources
from proberlib.building.cache import Cache, digest, file_digest
from proberlib.building.folder import addon_name
from proberlib.building.installed import exporter_of, installed_modules
from proberlib.building.packages import NoPackage, Packages
from proberlib.building.recipe import Built, Recipe, TargetNginx, read_manifest, write_manifest
from proberlib.building.shell import find_compiler, toolchain
from proberlib.building.workshop import NeedsStaticBuild, Product, Workshop
from proberlib.settings import Settings

# The package of each module that others are built upon, by the start of the symbols that it defines.
_BASE_MODULES = {
    "ndk_": "libnginx-mod-http-ndk",
    "ngx_stream_": "libnginx-mod-stream",
    "ngx_mail_": "libnginx-mod-mail",
}


@dataclass
class _LastBuild:
    """What a workshop made last, and from what."""

    contents: str
    other_inputs: dict[str, str] = field(default_factory=dict)
    """The digest of each."""
    product: str = ""
    """The name of its entry in the cache."""
    needed: list[str] = field(default_factory=list)
    why_static: str = ""
    """If it turned out that the module cannot be a dynamic one."""


class Builder:
    def __init__(self, nginx: TargetNginx, settings: Settings, cache: Cache) -> None:
        self._nginx, self._settings, self._cache = nginx, settings, cache
        self._packages = Packages(nginx, settings, cache)
        self._needed: dict[Path, list[Path]] = {}
        self._loaded: Sequence[Path] = ()

    def build(self, folder: Path, earlier: Sequence[Path], loaded: Sequence[Path]) -> tuple[Built, list[Path]]:
        """The build, and the modules that must be loaded before it.

        `earlier` are the folders, and `loaded` the .so files, of the modules that the user has put first.
        """
        find_compiler(self._settings.environment)
        self._loaded = loaded
        recipe = self._recipe(folder, earlier)
        try:
            built = self.compile(recipe)
        except NeedsStaticBuild as reason:
            if not sources.are_complete(recipe.sources):
                why = f"{reason}, so nginx must be built with it, and {recipe.sources} holds only nginx's headers"
                raise failures.failure(recipe, f"{why}\n{sources.how_to_get_sources(self._nginx)}") from None
            built = self.compile(replace(recipe, earlier=self._with_those_linked_in(recipe), is_static=True))
        return built, self._needed[folder]

    def _recipe(self, folder: Path, earlier: Sequence[Path]) -> Recipe:
        nginx_sources = sources.nginx_sources(self._nginx, self._settings, self._packages)
        roots = sources.library_roots(self._nginx, self._settings, self._packages)
        recipe = Recipe(folder, self._nginx, nginx_sources, roots, list(earlier))
        # Its other modules may have changed the layout of nginx's structures.
        if not arguments.is_compatible(self._nginx):
            recipe = replace(recipe, earlier=self._with_those_linked_in(recipe))
        if any(map(sources.is_ndk, recipe.earlier)):
            return recipe
        for user in (*earlier, folder):
            if ndk := sources.find_ndk(user, self._nginx, self._packages):
                return replace(recipe, earlier=[ndk, *recipe.earlier])
        return recipe

    def _with_those_linked_in(self, recipe: Recipe) -> list[Path]:
        """A folder of the user's takes the place of the same module in this nginx."""
        by_name = {addon_name(one): one for one in (*arguments.linked_in(self._nginx, recipe.sources), *recipe.earlier)}
        by_name.pop(addon_name(recipe.folder), None)
        return list(by_name.values())

    def compile(self, recipe: Recipe) -> Built:
        """Raises BuildFailed, NeedsStaticBuild."""
        try:
            return self._compile(recipe)
        except OSError as error:
            raise failures.failure(recipe, f"{error.filename or self._cache.folder}: {error.strerror}") from None

    def _compile(self, recipe: Recipe) -> Built:
        for folder in (recipe.sources, *recipe.library_roots, *recipe.earlier):
            self._cache.keep(folder)
        key = digest(asdict(recipe), file_digest(recipe.nginx.path), toolchain(self._settings.environment))
        with self._cache.changing(f"workshop-{key}") as entry:
            workshop = Workshop(recipe, self._settings.environment, self._cache, entry)
            contents = workshop.contents()
            last, was_cached = self._still_valid(entry / "last.json", contents), True
            if last is None:
                (entry / "last.json").unlink(missing_ok=True)
                try:
                    last, was_cached = self._build_anew(recipe, workshop, contents)
                finally:
                    self._cache.trim()
                # If a file was saved meanwhile, the product may hold either version.
                if workshop.contents() == contents:
                    (entry / "last.json").write_text(json.dumps(asdict(last)))
        if last.why_static:
            raise NeedsStaticBuild(last.why_static)
        self._needed[recipe.folder] = list(map(Path, last.needed))
        built = read_manifest(self._cache.use(last.product))
        assert built
        return replace(built, was_cached=was_cached)

    def _still_valid(self, record: Path, contents: str) -> _LastBuild | None:
        try:
            last = _LastBuild(**json.loads(record.read_bytes()))
        except (OSError, ValueError):
            return None
        if last.contents != contents or any(file_digest(Path(path)) != was for path, was in last.other_inputs.items()):
            return None
        for path in last.needed:
            self._cache.keep(Path(path))
        is_whole = last.why_static or read_manifest(self._cache.use(last.product))
        return last if is_whole and all(map(os.path.isfile, last.needed)) else None

    def _build_anew(self, recipe: Recipe, workshop: Workshop, contents: str) -> tuple[_LastBuild, bool]:
        """Also tells whether the cache had that very product, as after a change to a file that is not compiled."""
        needed = []
        try:
            product = workshop.build(self._settings.jobs or len(os.sched_getaffinity(0)))
            if product.files and not (recipe.is_static or recipe.has_asan):
                needed = loading.modules_needed(
                    recipe, product.files, workshop, lambda name: self._provide(name, recipe)
                )
        except NeedsStaticBuild as reason:
            return _LastBuild(contents, why_static=str(reason)), False
        name, was_cached = self._publish(recipe, product)
        other_inputs = {str(path): file_digest(path) for path in product.other_inputs}
        return _LastBuild(contents, other_inputs, name, list(map(str, needed))), was_cached

    def _publish(self, recipe: Recipe, product: Product) -> tuple[str, bool]:
        """A product gets an entry of its own and never changes, since a hunt may be using it during the next build."""
        name = f"built-{digest(asdict(recipe), [file_digest(file) for file in product.files])}"
        with self._cache.changing(name) as entry:
            if read_manifest(entry):
                return name, True
            for file in product.files:
                shutil.copy(file, entry / file.name)
            write_manifest(entry, recipe, [file.name for file in product.files], product.module_names)
        return name, False

    def _provide(self, symbol: str, recipe: Recipe) -> Path | None:
        """The module that defines a symbol: the user's, else NDK from its sources, else a packaged one."""
        if found := exporter_of(symbol, self._loaded):
            return found
        for folder in recipe.earlier:
            if symbol.startswith("ndk_") and (folder / "src" / "ndk.c").is_file():
                ndk = self.compile(replace(recipe, folder=folder, earlier=[], is_helper=True))
                return exporter_of(symbol, ndk.modules)
        if found := exporter_of(symbol, installed_modules(self._nginx.module_folders)):
            return found
        for start, package in _BASE_MODULES.items():
            if symbol.startswith(start):
                with suppress(NoPackage):
                    folder = self._packages.unpacked(package) / "usr" / "lib" / "nginx" / "modules"
                    return exporter_of(symbol, installed_modules([folder]))
        return None
