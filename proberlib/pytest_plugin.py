"""The pytest plugin. Every pytest run in the venv loads this file, so it only declares; `pytest_support` works."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from proberlib.server.server import Server

# Each is a flag, --prober-NAME, and an ini option, prober_NAME: its metavar, its ini type and its help.
SETTINGS: dict[str, tuple[str, Any, str]] = {
    "nginx": ("BIN", "string", "the nginx binary (the system's)"),
    "load": ("MODULE.so", "linelist", "load a module; repeatable"),
    "location": ("DIRECTIVES", "string", "what `location /` holds"),
    "http": ("DIRECTIVES", "string", "directives for the http block"),
    "valgrind": ("", "bool", "run the server under memcheck"),
    "conf": ("FILE", "string", "the conf template that prober_server boots"),
    "allow_log": ("REGEX", "string", "alert, crit and emerg lines that prober_server excuses"),
    "timeout": ("SECONDS", "string", "the time limit of each scenario"),
    "max_memory": ("SIZE", "string", "the memory limit of each scenario"),
    "scenarios": ("DIR", "linelist", "also collect these scenarios, named as for `proberlib run`; repeatable"),
    "output": ("DIR", "string", "the folder for the scenarios' logs and outcomes.json (prober.out)"),
}
MARKER_SETTINGS = tuple(name for name in SETTINGS if name not in ("scenarios", "output"))


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("proberlib", "nginx leak tests (proberlib)")
    for name, (metavar, kind, description) in SETTINGS.items():
        how: dict[str, Any] = {"action": "append" if kind == "linelist" else "store", "metavar": metavar}
        how = {"action": "store_true"} if kind == "bool" else how
        group.addoption(f"--prober-{name.replace('_', '-')}", help=description, **how)
        parser.addini(f"prober_{name}", description, kind)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"prober({', '.join(MARKER_SETTINGS)}): proberlib's settings for one test")
    if config.getoption("prober_scenarios") or config.getini("prober_scenarios"):
        from proberlib.pytest_support.scenarios import collect_scenarios

        collect_scenarios(config)


@pytest.fixture
def prober_server(request: pytest.FixtureRequest) -> Iterator[Server]:
    """A proberlib.Server: a fresh nginx, set up by the `prober` marker. Its logs are checked after the test."""
    from proberlib.pytest_support.server import serve

    yield from serve(request)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, None, None]:
    if call.excinfo and "proberlib.server.server" in sys.modules:
        from proberlib.pytest_support.failures import explain

        explain(item, call.when, call.excinfo)
    yield
