import ast
import sys

import pytest

import proberlib
from tests import support

LAYERS = [
    *("errors", "text", "tap", "syntax", "parsing", "settings", "waiting", "process", "conf", "traffic"),
    *("upstream", "probe", "trace", "server", "oracles", "hunting", "suites", "rules", "scenario", "report"),
    *("cli", "pytest_support", "pytest_plugin", "__main__", "__init__"),
]
PACKAGE = support.ROOT / "proberlib"


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("proberlib"):
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


def test_imports_point_one_way():
    files = [path for path in PACKAGE.rglob("*.py") if "bundled" not in path.parts]
    upward = [
        (str(path.relative_to(PACKAGE)), layer)
        for path in files
        for layer in imported_layers(path)
        if LAYERS.index(layer) > LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    ]
    assert len(files) > 50
    assert upward == []


def test_the_public_names_are_the_ones_we_mean_to_keep():
    assert [name for name in proberlib.__all__ if getattr(proberlib, name).__name__ == name] == [
        *("Baseline", "CheckFailed", "FakeUpstream", "GaugeUnavailable", "ProberError", "Server", "Snapshot", "Tap"),
        *("Unavailable", "delta", "drain_wait", "hunt", "no_growth", "run_bounded", "signal_wait", "slope_check"),
        *("stall_reader", "starve_fds"),
    ]


@pytest.mark.parametrize(
    "module", ["", ".cli.slope_check", ".cli.signal_wait", ".cli.drain_wait", ".cli.lib_functions"]
)
def test_the_package_and_the_helpers_load_nothing_heavy(module):
    done = support.command(sys.executable, "-c", f"import sys, proberlib{module}; print(*sys.modules)")
    loaded = set(done.stdout.split())
    assert "proberlib" in loaded
    assert not loaded & {
        "sh",
        "psutil",
        "tenacity",
        "elftools",
        "regex",
        "rich",
        "jinja2",
        "argparse",
        "dataclasses",
        "configparser",
        "logging",
        "ssl",
    }
