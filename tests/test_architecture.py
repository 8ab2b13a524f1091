import ast
import configparser
import graphlib
import re
import sys
from collections import Counter, defaultdict
from functools import cache
from importlib.util import resolve_name

import pytest

import proberlib
from tests import support

LAYERS = [
    *("errors", "interruptions", "text", "tap", "syntax", "parsing", "settings", "waiting"),
    *("process", "conf", "traffic", "upstream", "probe", "trace", "accounting", "building"),
    *("server", "oracles", "verdict", "hunting", "watching", "suites", "rules"),
    *("scenario", "report", "cli", "pytest_support", "pytest_plugin", "__main__", "__init__"),
]
PACKAGE = support.ROOT / "proberlib"


@cache
def syntax_trees():
    paths = [path for path in PACKAGE.rglob("*.py") if "bundled" not in path.parts]
    return {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in paths}


def module_name(file):
    return f"proberlib/{file}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imports(sources):
    """For each file, the files that it imports. Imports in a function or under TYPE_CHECKING count too."""
    files = {module_name(file): file for file in sources}
    graph = {}
    for file, tree in sources.items():
        package = f"proberlib/{file}".rpartition("/")[0].replace("/", ".")
        names = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    submodule = f"{parent}.{alias.name}"
                    names.add(submodule if submodule in files else parent)
        graph[file] = {files[name] for name in names if name in files}
    return graph


def layer(file):
    return LAYERS.index(file.split("/")[0].removesuffix(".py"))


def test_imports_point_one_way():
    upward = [
        (file, used)
        for file, all_used in imports(syntax_trees()).items()
        for used in all_used
        if layer(used) > layer(file)
    ]
    assert len(syntax_trees()) > 50
    assert upward == []


def test_the_verdict_touches_no_server():
    """Of the packages that can reach a server, it may import only the files that hold data types and their words."""
    data = {"probe/gauges.py", "probe/snapshot.py", "probe/evidence.py", "trace/stack.py", "traffic/request.py"}
    data.add("trace/code_map.py")
    used = set().union(*(used for file, used in imports(syntax_trees()).items() if file.startswith("verdict/")))
    assert used
    assert {file for file in used if LAYERS.index("waiting") <= layer(file) < LAYERS.index("verdict")} <= data


def import_cycle(sources):
    try:
        graphlib.TopologicalSorter(imports(sources)).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_there_is_no_import_cycle():
    assert import_cycle(syntax_trees()) == []


@pytest.mark.parametrize(
    "closing",
    [
        "import proberlib.probe.a",
        "from proberlib.probe import a",
        "from .a import name",
        "def late():\n    from proberlib.probe.a import name",
        "if TYPE_CHECKING:\n    from proberlib.probe.a import Name",
    ],
)
def test_a_planted_import_cycle_is_found(closing):
    sources = {"probe/a.py": ast.parse("from proberlib.probe.b import name"), "probe/b.py": ast.parse(closing)}
    assert set(import_cycle(sources)) == set(sources)


@cache
def boolean_names():
    """The fields, parameters and functions that are annotated `bool` wherever the source declares them."""
    types = defaultdict(set)
    for _, node in nodes():
        if isinstance(node, ast.AnnAssign):
            types[ast.unparse(node.target).removeprefix("self.")].add(ast.unparse(node.annotation))
        elif isinstance(node, ast.arg) and node.annotation:
            types[node.arg].add(ast.unparse(node.annotation))
        elif isinstance(node, ast.FunctionDef) and node.returns:
            types[node.name].add(ast.unparse(node.returns))
    return {name for name, found in types.items() if found <= {"bool", "ClassVar[bool]"}}


def is_boolean(node):
    """A name counts if it is annotated so, or if it reads as a question."""
    if isinstance(node, ast.BoolOp):
        return isinstance(node.op, ast.And) or all(map(is_boolean, node.values))
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    if isinstance(node, ast.Call):
        node = node.func
    name = getattr(node, "attr", getattr(node, "id", ""))
    question = r"_?(is|has|are|was)_\w+|bool|any|all|isinstance|startswith|endswith|exists"
    return isinstance(node, ast.Compare) or name in boolean_names() or bool(re.fullmatch(question, name))


def multiplies_by_a_boolean(node):
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
        return False
    return is_boolean(node.left) or is_boolean(node.right)


def loops_over_a_conditional(node):
    return isinstance(node, ast.For | ast.AsyncFor | ast.comprehension) and isinstance(node.iter, ast.IfExp)


@pytest.mark.parametrize("is_golfed", [multiplies_by_a_boolean, loops_over_a_conditional])
def test_a_condition_is_written_as_an_if_statement(is_golfed):
    golfed = [f"{file}: {ast.unparse(node).splitlines()[0]}" for file, node in nodes() if is_golfed(node)]
    assert golfed == []


@pytest.mark.parametrize(
    ("code", "is_golfed"),
    [
        ("seen += [one] * (one not in seen)", True),
        ("line = 'x' * bool(notes)", True),
        ("line = (not quiet) * f'{one}'", True),
        ("flags = ['-k'] * server.is_tls", True),
        ("lines = [note] * leak.in_master", True),
        ("for one in many if wanted else (): pass", True),
        ("[one for one in (many if wanted else ())]", True),
        ("line = '-' * width + ' ' * (depth or 1)", False),
        ("[one for one in many if wanted]", False),
    ],
)
def test_planted_golf_is_found(code, is_golfed):
    found = [
        node for node in ast.walk(ast.parse(code)) if multiplies_by_a_boolean(node) or loops_over_a_conditional(node)
    ]
    assert bool(found) == is_golfed


@cache
def nodes():
    return [(file, node) for file, tree in syntax_trees().items() for node in ast.walk(tree)]


def files_with(is_one):
    """The modules with such a node in their syntax tree."""
    return {file for file, node in nodes() if is_one(node)}


def test_the_libraries_that_are_imported_are_those_that_an_install_brings():
    imported = set()
    for _, node in nodes():
        if isinstance(node, ast.Import):
            imported.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.partition(".")[0])
    # Only pytest loads the plugin.
    libraries = imported - sys.stdlib_module_names - {"proberlib", "pytest", "_pytest"}
    setup = configparser.ConfigParser()
    setup.read(support.ROOT / "setup.cfg")
    required = re.findall(r"^\w+", setup["options"]["install_requires"].replace("pyelftools", "elftools"), re.MULTILINE)
    assert libraries == set(required)


def test_only_the_settings_read_the_environment():
    def reads(node):
        return getattr(node, "attr", getattr(node, "name", None)) in ("environ", "environb", "getenv")

    # These hand the environment on to a command whole, or ask what kind of terminal this is.
    no_settings = {"process/assistant.py", "process/bounded.py", "process/inherited.py", "process/supervisor.py"}
    no_settings |= {
        "process/launcher.py",
        "report/hunt_text.py",
        "report/progress.py",
    }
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
        *(
            "Unavailable",
            "delta",
            "drain_wait",
            "hunt",
            "memory",
            "no_growth",
            "run_bounded",
            "signal_wait",
            "slope_check",
        ),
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
        "numpy",
        "rich",
        "jinja2",
        "argparse",
        "dataclasses",
        "configparser",
        "logging",
        "ssl",
    }


def test_no_two_classes_share_a_name():
    classes = [node for tree in syntax_trees().values() for node in tree.body if isinstance(node, ast.ClassDef)]
    names = Counter(node.name for node in classes if not node.name.startswith("_"))
    assert [name for name, count in names.items() if count > 1] == []
