"""What to build, and what came of it. The second is kept as JSON beside the files that it describes."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from proberlib.errors import UsageError

MANIFEST = "proberlib-build.json"
UNDEFINED_SYMBOL = re.compile(r"undefined symbol: (\w+)")
"""As the loader says it."""


class BuildFailed(UsageError):
    """It is a UsageError so that no scenario skips because of it, as one may for a build that is merely missing."""


@dataclass(frozen=True)
class TargetNginx:
    """The nginx that is to load the module."""

    path: Path
    flavor: str
    version: str
    arguments: Sequence[str]
    """Those of its `configure`."""
    module_folders: Sequence[Path]

    @property
    def root(self) -> Path:
        """The folder that holds `usr`, if this nginx is a package that was only unpacked."""
        return self.path.resolve().parent.parent.parent


@dataclass(frozen=True)
class Recipe:
    folder: Path
    nginx: TargetNginx
    sources: Path
    """Those of nginx."""
    library_roots: Sequence[Path] = ()
    """Folders with unpacked packages, whose headers and libraries the compiler is to see."""
    earlier: Sequence[Path] = ()
    """The folders of modules that are configured first, since this one may need their headers."""
    is_helper: bool = False
    is_static: bool = False
    has_asan: bool = False


@dataclass(frozen=True)
class Built:
    recipe: Recipe
    modules: Sequence[Path]
    """Its own .so files, in load order. Empty for a static build."""
    nginx: Path | None
    """For a static build, the nginx that holds the module."""
    module_names: Sequence[str]
    """Its `ngx_module_t` variables, which tell its code from the rest of a static build."""
    was_cached: bool = field(default=True, compare=False)

    @property
    def folder(self) -> Path:
        """The real path of the module's folder. The debug information names the files in it."""
        return self.recipe.folder

    @property
    def is_helper(self) -> bool:
        """Whether it was built only because another module needs it, as NDK is."""
        return self.recipe.is_helper

    @property
    def files(self) -> list[Path]:
        return [self.nginx] if self.nginx else list(self.modules)


def write_manifest(folder: Path, recipe: Recipe, files: Sequence[str], module_names: Sequence[str]) -> None:
    document = {"recipe": asdict(recipe), "files": files, "module_names": module_names}
    (folder / MANIFEST).write_text(json.dumps(document, default=str))


def read_manifest(folder: Path) -> Built | None:
    """None unless the folder holds a whole build."""
    try:
        document = json.loads((folder / MANIFEST).read_bytes())
        recipe, nginx = document["recipe"], document["recipe"]["nginx"]
        nginx.update(path=Path(nginx["path"]), module_folders=list(map(Path, nginx["module_folders"])))
        recipe.update(
            folder=Path(recipe["folder"]),
            nginx=TargetNginx(**nginx),
            sources=Path(recipe["sources"]),
            library_roots=list(map(Path, recipe["library_roots"])),
            earlier=list(map(Path, recipe["earlier"])),
        )
        files = [folder / name for name in document["files"]]
        if not all(file.is_file() for file in files):
            return None
        if recipe["is_static"]:
            return Built(Recipe(**recipe), [], files[0], document["module_names"])
        return Built(Recipe(**recipe), files, None, document["module_names"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
