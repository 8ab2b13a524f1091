"""Which binary and which modules a run uses, as the PROBER_* variables and the flags name them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from proberlib.errors import ProberError, UsageError
from proberlib.probe.document import STUB_DIRECTIVES
from proberlib.server import instruments
from proberlib.server.binary import Nginx, build_folder, find_nginx


@dataclass(frozen=True)
class Build:
    nginx: Nginx
    folder: Path | None
    """The source build, which holds objs/. None for a packaged nginx."""
    modules: Sequence[Path]
    """What @LOAD@ loads."""
    module_path: Path | None
    """The file that holds PROBER_MODULE's code: the module, or the binary of a static build."""
    sanitized: bool

    def can_serve(self, probe: str) -> bool:
        """Whether there is a module for these probe directives. A mistake in them is then nginx's to report."""
        directive = os.fsencode(re.split(r"[\s;]", probe.strip())[0])
        if not directive or probe == STUB_DIRECTIVES:
            return False
        return self.module_path is not None or any(directive in module.read_bytes() for module in self.modules)


def find_module(name: str | os.PathLike[str], nginx: Nginx) -> Path:
    """A path, or the bare name of a module that came with this nginx."""
    folders = [Path.cwd(), *([] if os.path.dirname(name) else nginx.module_folders())]
    for folder in folders:
        if (folder / name).is_file():
            return (folder / name).absolute()
    raise UsageError(f"no module {name} in {', '.join(map(str, folders))}")


def resolve_build(
    variables: Mapping[str, str], named: str | None, flavor: str | None, version: str | None, load: Sequence[str]
) -> Build:
    nginx = find_nginx(named, variables, flavor, version)
    folder = build_folder(variables, flavor, version)
    if folder is None or not folder.is_dir():
        folder = nginx.path.parent.parent if nginx.path.parent.name == "objs" else None
    module_path = _probe_module(variables, nginx, folder) if variables.get("PROBER_MODULE") else None
    own = [module_path] if module_path and module_path != nginx.path else []
    modules = list({path.resolve(): path for path in [*own, *(find_module(name, nginx) for name in load)]}.values())
    return Build(nginx, folder, modules, module_path, instruments.is_sanitized([nginx.path, *modules], variables))


def _probe_module(variables: Mapping[str, str], nginx: Nginx, folder: Path | None) -> Path:
    name, directive = variables["PROBER_MODULE"], variables.get("PROBER_DIRECTIVE", "")
    if directive and os.fsencode(directive) in nginx.path.read_bytes():
        return nginx.path
    try:
        module = folder / "objs" / name if folder else find_module(name, nginx)
    except UsageError as error:
        # Like any missing build, this is for `requires` to skip on.
        raise ProberError(f"PROBER_MODULE: {error}") from None
    if not module.is_file():
        raise ProberError(f"PROBER_MODULE is neither built into {nginx.path} nor at {module}")
    if os.fsencode(directive) not in module.read_bytes():
        raise ProberError(f"neither {nginx.path} nor {module} defines PROBER_DIRECTIVE, {directive}")
    if variables.get("PROBER_ALLOW_STALE_SO") != "1":
        for source in Path(variables.get("PROBER_ROOT") or ".", "src").glob("ngx_test_probe*.[ch]"):
            if source.stat().st_mtime_ns > module.stat().st_mtime_ns:
                raise ProberError(f"{module} is stale: {source} is newer; rebuild it, or set PROBER_ALLOW_STALE_SO=1")
    return module
