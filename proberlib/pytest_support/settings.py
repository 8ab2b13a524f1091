"""One test's settings: a marker beats a flag, which beats a PROBER_* variable, which beats the ini file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import pytest

from proberlib.errors import UsageError
from proberlib.pytest_support.declared import MARKER_SETTINGS, SETTINGS, from_ini
from proberlib.settings import Settings

_VARIABLES = ("nginx", "nginx_src", "location", "http", "timeout", "max_memory", "output")
_PATHS = ("nginx", "nginx_src", "load", "conf", "scenarios", "output")


def of_run(config: pytest.Config) -> dict[str, Any]:
    settings, environment = {}, Settings.from_environment().environment
    started_in = config.invocation_params.dir
    for name in SETTINGS:
        variable = environment.get(vars(Settings)[name].variable) if name in _VARIABLES else None
        if value := config.getoption(f"prober_{name}") or variable:
            settings[name] = _anchored(name, value, started_in)
        else:
            folder = config.inipath.parent if config.inipath else started_in
            settings[name] = _anchored(name, from_ini(config, name), folder)
    return settings


def of_test(item: pytest.Item) -> dict[str, Any]:
    """The markers of the module, the class and the test add up, and the nearest wins."""
    settings = of_run(item.config)
    for node in item.listchain():
        for marker in reversed([marker for marker in node.own_markers if marker.name == "prober"]):
            if marker.args or set(marker.kwargs) - set(MARKER_SETTINGS):
                wrong = ", ".join([*map(repr, marker.args), *sorted(set(marker.kwargs) - set(MARKER_SETTINGS))])
                raise UsageError(f"the prober marker takes the keywords {', '.join(MARKER_SETTINGS)}, not {wrong}")
            folder = item.path if item.path.is_dir() else item.path.parent
            settings |= {name: _anchored(name, value, folder) for name, value in marker.kwargs.items()}
    return settings


def as_flags(chosen: dict[str, Any]) -> dict[str, Any]:
    """The same as flags of our commands, so that they mean the same."""
    flags = {name: chosen[name] for name in (*_VARIABLES, "load", "accept")}
    # Empty, not missing, so that a marker's None also clears a variable.
    return flags | {name: chosen[name] or "" for name in ("location", "http")} | {"valgrind": bool(chosen["valgrind"])}


def _anchored(name: str, value: Any, folder: Path) -> Any:
    """A path counts from where it was written. A bare name may mean a packaged module or a bundled scenario."""

    def anchor(word: str | os.PathLike[str]) -> str:
        is_here = (folder / word).is_dir() if name == "scenarios" else (folder / word).is_file()
        if name == "load" and (folder / word / "config").is_file():
            is_here = True
        is_a_path = os.path.dirname(word) or name in ("conf", "output", "nginx_src")
        return str(folder / word) if is_here or is_a_path else str(word)

    if SETTINGS[name][1] == "linelist":
        words = [value] if isinstance(value, str | os.PathLike) else value or ()
        return [anchor(word) if name in _PATHS else word for word in words]
    return anchor(value) if value and name in _PATHS else value or None
