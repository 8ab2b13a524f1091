"""Runs the manual's examples as they are printed. Those that take seconds are left to the weekly lane."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest

from proberlib.server.binary import nginx_at
from tests import support
from tests.support import examples

PAGES = [
    support.ROOT / "README.md",
    support.ROOT / "CONTRIBUTING.md",
    support.ROOT / "CHANGELOG.md",
    *sorted((support.ROOT / "docs").glob("*.md")),
]


def shape(text):
    """Without what differs between runs: numbers, the width of columns, and a slow run's lines of progress."""
    text = support.without_progress(text)
    text = re.sub(r"0x\w+|\[\w{6}\]|(?<=--fail-at )\w+|\d+", "N", text)
    return [" ".join(line.split()) for line in text.splitlines()]


def console_example(page):
    """The last command of the page's first console example, and the output that is shown for it."""
    command, _, shown = re.split(r"(?m)^\$ ", examples(page, "console")[0])[-1].partition("\n")
    return command, shown


@pytest.mark.weekly
@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("hunting", "traffic", "error-paths", "real-conf", "coverage"))],
)
def test_a_hunt_prints_what_the_page_shows(public_folder, page):
    command, shown = console_example(page)
    if nginx_at(support.NGINX).version != "1.22.1":
        pytest.skip("the example is a leak of nginx 1.22.1 and its modules")
    for name in ("tests", ".cache"):
        (public_folder / name).symlink_to(support.ROOT / name)
    # Workers may not be allowed into the checkout, and must read this conf's pages.
    if "tests/confs" in command:
        (public_folder / "tests").unlink()
        shutil.copytree(support.ROOT / "tests" / "confs", public_folder / "tests" / "confs")
    # The page shows a first build, so the cache must be empty.
    env = {"PATH": f"{support.SCRIPTS}:{os.environ['PATH']}", "PROBER_CACHE": str(public_folder / "builds")}
    done = support.command("/bin/sh", "-c", f"exec 2>&1; {command}", cwd=public_folder, env=env)
    printed, wanted = ("\n".join(shape(text)) for text in (done.stdout, shown))
    assert re.fullmatch("(?s:.*)".join(map(re.escape, wanted.split("\n...\n"))), printed), printed


@pytest.mark.weekly
@support.needs("valgrind")
def test_the_batch_example(tmp_path):
    command, shown = console_example("docs/scenarios.md")
    assert shape(support.command(*command.split(), cwd=tmp_path).stdout) == shape(shown)


def test_the_bound_example():
    command, shown = console_example("docs/bounded-runs.md")
    assert shape(support.command(*shlex.split(command)).stderr) == shape(shown)


@pytest.mark.parametrize(("recipe", "status"), [("true", 0), ("false", 1)])
def test_the_run_bounded_example(tmp_path, recipe, status):
    (tmp_path / "make").write_text(f"#!/bin/sh\n{recipe}\n")
    (tmp_path / "make").chmod(0o755)
    code = "import proberlib\n" + examples("docs/bounded-runs.md", "python")[0]
    done = support.command(sys.executable, "-c", code, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert (done.returncode, "make: failed" in done.stderr) == (status, bool(status)), done.stderr


def test_the_scenario_of_the_guide_and_its_control(tmp_path):
    page = "docs/for-scenario-writers.md"
    command, shown = console_example(page)
    (driver,) = [script for script in examples(page, "sh") if script.startswith("#!")]
    folder = tmp_path / command.split()[-1]
    support.write_scenario(folder, {"nginx.conf": examples(page, "nginx")[0], "driver.sh": driver})

    healthy = support.command(*command.split(), cwd=tmp_path)
    assert (healthy.returncode, shape(healthy.stdout + healthy.stderr)) == (0, shape(shown))

    leaking = support.command(*command.split(), "--load", support.LEAKY, "--location", "leak malloc;", cwd=tmp_path)
    assert (leaking.returncode, re.findall("not ok.*", leaking.stdout)) == (1, ["not ok - requests leak no memory"])


def test_the_helpers_in_the_readme(run_scenario):
    (calls,) = [script for script in examples("README.md", "sh") if "prober_slope_check" in script]
    done = run_scenario({"driver.sh": f"set -e\n{calls}echo 1..1; echo ok"})
    assert done.returncode == 0, done


@pytest.mark.parametrize(
    ("index", "printed"),
    [(0, "= 0 total"), (1, "clean [] {}"), support.weekly(2, "inconclusive [")],
)
def test_the_python_examples(tmp_path, index, printed):
    (tmp_path / "nginx.conf").write_text(examples("docs/python.md", "nginx")[0])
    done = support.command(sys.executable, "-c", examples("docs/python.md", "python")[index], cwd=tmp_path)
    assert (done.returncode, printed in done.stdout) == (0, True), done.stderr


def test_the_python_driver_example(run_scenario):
    done = run_scenario({"driver.py": examples("docs/python.md", "python")[3]})
    assert (done.returncode, done.stdout.count("\nok ")) == (0, 2), done


@pytest.mark.weekly
@pytest.mark.parametrize("page", ["docs/causes.md", "docs/error-paths.md"])
def test_a_command_that_is_said_to_pass(tmp_path, page):
    done = support.command(*shlex.split(examples(page, "sh")[0]), "--ops", "20", cwd=tmp_path)
    assert done.returncode == 0, done


def keys(node, prefix=""):
    if isinstance(node, list):
        return set().union(*(keys(item, prefix) for item in node))
    if isinstance(node, dict):
        return {prefix + key for key in node}.union(*(keys(value, f"{prefix}{key}.") for key, value in node.items()))
    return set()


def test_the_files_have_the_documented_keys(run_scenario, tmp_path):
    outcomes, hunt, _memory, probe = (keys(json.loads(block)) for block in examples("docs/formats.md", "json"))
    done = run_scenario({"driver.sh": "echo 1..1; echo ok; prober_probe_body $AT"})
    assert keys(done.outcomes) == outcomes
    assert keys(json.loads(done.stdout.splitlines()[-1])) == probe
    leak = ("--load", support.LEAKY, "--http", "leak_on_reload malloc;", "--op", "reload")
    support.command("proberlib", "hunt", *leak, "--json", tmp_path / "r.json")
    assert keys(json.loads((tmp_path / "r.json").read_text())) == hunt


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())]
    assert len(links) > 20
    assert [link for link in links if link[2] not in anchors(link[0].parent / link[1] if link[1] else link[0])] == []


def test_the_reference_lists_every_page():
    listed = re.findall(r"\]\(([\w-]+\.md)\)", (support.ROOT / "docs/README.md").read_text())
    assert {"README.md", *listed} == {page.name for page in (support.ROOT / "docs").glob("*.md")}


def test_every_flag_and_function_of_the_release_is_still_documented():
    surface = json.loads((support.ROOT / "tests/release/recorded/surface.json").read_text())
    promised = set(surface["lib.sh"]).union(*surface["flags"].values())
    manual = [page.read_text() for page in PAGES if page.name != "CHANGELOG.md"]
    assert promised - set(re.findall(r"[\w-]+", " ".join(manual))) == set()
