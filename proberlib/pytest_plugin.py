"""The pytest plugin. Every pytest run in the venv loads this file, so it only declares; `pytest_support` works."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from proberlib.pytest_support.declared import MARKER_SETTINGS, SETTINGS, from_ini

if TYPE_CHECKING:
    from proberlib.server.server import Server


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("proberlib", "nginx leak tests (proberlib)")
    for name, (metavar, kind, description) in SETTINGS.items():
        how: dict[str, Any] = {"action": "append" if kind == "linelist" else "store", "metavar": metavar}
        how = {"action": "store_true"} if kind == "bool" else how
        group.addoption(f"--prober-{name.replace('_', '-')}", help=description, **how)
        parser.addini(f"prober_{name}", description, kind)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"prober({', '.join(MARKER_SETTINGS)}): proberlib's settings for one test")
    if config.getoption("prober_scenarios") or from_ini(config, "scenarios"):
        from proberlib.pytest_support.scenarios import collect_scenarios

        collect_scenarios(config)
    if config.getoption("prober_blocks") or from_ini(config, "blocks"):
        from proberlib.pytest_support.blocks import BlockPlugin

        config.pluginmanager.register(BlockPlugin(config), "proberlib-blocks")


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
