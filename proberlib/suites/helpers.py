"""When a block gets the installed modules that it needs beside the user's own, such as echo or Lua."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from proberlib.building.built import origin_of
from proberlib.building.installed import installed_modules
from proberlib.server.boot_errors import UnknownName
from proberlib.server.helper_modules import HelperModules, package_of
from proberlib.server.spec import ServerSpec
from proberlib.suites.block import Skip

T = TypeVar("T")


class BlockHelpers:
    def __init__(self, base: ServerSpec) -> None:
        # Without a module that we built, an installed copy could stand in for the one that the user forgot to load.
        self._is_wanted = any(map(origin_of, [base.nginx.path, *base.modules]))
        self._helpers = HelperModules(installed_modules(base.nginx.module_folders()))

    def supplying(self, spec: ServerSpec, hunt: Callable[[ServerSpec], T]) -> T:
        """Raises Skip if we know which package would have supplied what the block still lacks."""
        if not self._is_wanted:
            return hunt(spec)
        try:
            return self._helpers.supplying(spec, hunt)
        except UnknownName as error:
            if package := package_of(error.name):
                raise Skip(f"it needs a module that is not installed ({package}, or --load): {error.gist}") from None
            raise
