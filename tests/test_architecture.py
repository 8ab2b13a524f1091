import ast
import re
import sys
from collections import Counter

import pytest

import proberlib
from tests import support

LAYERS = [
    *("errors", "text", "tap", "syntax", "parsing", "settings", "waiting", "process", "conf", "traffic"),
    *("upstream", "probe", "trace", "server", "oracles", "hunting", "watching", "suites", "rules", "scenario"),
    *("report", "cli", "pytest_support", "pytest_plugin", "__main__", "__init__"),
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


def files_with(is_one):
    """The modules with such a node in their syntax tree."""
    files = [path for path in PACKAGE.rglob("*.py") if "bundled" not in path.parts]
    return {str(path.relative_to(PACKAGE)) for path in files if any(map(is_one, ast.walk(ast.parse(path.read_text()))))}


def test_only_the_settings_read_the_environment():
    def reads(node):
        return getattr(node, "attr", getattr(node, "name", None)) in ("environ", "environb", "getenv")

    # These hand the environment on to a command whole, or ask what kind of terminal this is.
    no_settings = {"process/bounded.py", "process/inherited.py", "process/supervisor.py"}
    no_settings |= {"report/hunt_text.py", "report/progress.py"}
    assert files_with(reads) - no_settings == {"settings.py"}


def test_variables_are_named_only_by_the_settings_and_the_shell_harnesss_contract():
    def names_one(node):
        """A message that mentions one does not count."""
        name = node.value if isinstance(node, ast.Constant) else node.arg if isinstance(node, ast.keyword) else None
        return isinstance(name, str) and re.fullmatch(r"PROBER_\w*", name)

    assert {name for name in files_with(names_one) if not name.startswith("scenario/compat/")} == {"settings.py"}


def test_the_public_names_are_the_ones_we_mean_to_keep():
    assert [name for name in proberlib.__all__ if getattr(proberlib, name).__name__ == name] == [
        *("Baseline", "CheckFailed", "FakeUpstream", "GaugeUnavailable", "ProberError", "Server", "Snapshot", "Tap"),
        *("Unavailable", "delta", "drain_wait", "hunt", "no_growth", "run_bounded", "signal_wait", "slope_check"),
        *("snapshot", "stall_reader", "starve_fds", "watch"),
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


def test_no_two_classes_share_a_name():
    files = [path for path in PACKAGE.rglob("*.py") if "bundled" not in path.parts]
    classes = [node for path in files for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
    names = Counter(node.name for node in classes if not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []
