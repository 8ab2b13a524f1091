"""A module's folder on the command line and in pytest."""

import json
import re
import sys

import pytest

from proberlib.process import kernel
from tests import support, warm
from tests.building.folders import CONFIG, FILE, GREETING, SOURCES, greeting, state_of
from tests.suites.files import PLAIN, block

QUICK = ("--ops", "20", "--settle", "50")
BUILT = rf"built {FILE} for nginx [\d.]+"
SUITE = """\
use Test::Nginx::Socket;
run_tests();
__DATA__

=== with echo
--- config
location /t { echo_location /greeting; }
location /greeting { greeting; }
--- request
GET /t

=== with Lua, which needs NDK and a library of its own
--- config
location /t { rewrite_by_lua_block { require "resty.core" } greeting; greeting_leak on; }
--- request
GET /t

=== with a module that is not installed
--- config
location /t { memc_pass 127.0.0.1:1; }
--- request
GET /t
"""


def hunt(*words, cwd=None):
    return warm.proberlib("hunt", *words, cwd=cwd)


def test_its_suite_is_hunted_and_a_leak_is_shown_in_its_source(tmp_path):
    suite = f"{PLAIN}\n__DATA__\n\n{block('leaks', 'greeting; greeting_leak on;')}"
    done = hunt(".", *QUICK, "--op", "request", cwd=greeting(tmp_path / "module", {"t/a.t": suite}))
    assert (done.returncode, "1 block: 0 clean, 1 leak" in done.stdout) == (1, True), done
    assert re.search(r"greeting_handler +src/greeting\.c:19\n", done.stdout), done


@pytest.mark.weekly
def test_its_suite_is_hunted_with_the_helpers_that_it_needs_and_a_block_can_be_rerun(tmp_path):
    folder = greeting(tmp_path / "a module", {"t/a.t": SUITE})
    before = state_of(folder)
    done = hunt(".", *QUICK, "--op", "request", "--nginx-src", SOURCES, "--json", tmp_path / "r.json", cwd=folder)
    assert re.fullmatch(rf"{BUILT}( \(cached\))?", done.stdout.splitlines()[0]), done
    assert re.search(r"greeting_handler +src/greeting\.c:19\n", done.stdout), done
    assert "not installed (libnginx-mod-http-memc" in " ".join(done.stdout.split())
    report = json.loads((tmp_path / "r.json").read_text())
    assert [row["verdict"] for row in report["blocks"]] == ["clean", "leak", "skipped"]
    assert [code["object"] for code in report["code"]] == [FILE]
    assert state_of(folder) == before

    [rerun] = re.findall(r"\S*proberlib hunt .*t/a\.t:12.*", done.stdout)
    again = support.command("/bin/bash", "-c", rerun, cwd=folder)
    assert ("--nginx-src" in rerun, again.returncode) == (True, 1), again
    assert re.fullmatch(rf"{BUILT} \(cached\)", again.stdout.splitlines()[0])


@pytest.mark.weekly
def test_a_folder_of_tests_keeps_its_meaning_and_gets_no_helpers(tmp_path):
    folder = greeting(tmp_path / "module", {"t/a.t": SUITE, "t/config": "port = 1984\n"})
    done = hunt("t", "--block", "with echo", cwd=folder)
    assert (done.returncode, "built" in done.stdout) == (2, False)
    assert 'unknown directive "echo_location"' in " ".join(done.stdout.split())


def test_a_location_is_hunted_in_place_of_a_suite_and_tap_stays_valid():
    done = hunt(GREETING, "--location", "greeting;", "--op", "get", "--tap", *QUICK)
    assert done.returncode == 0, done
    assert re.match(f"# {BUILT}", done.stdout)
    assert all(re.match(r"#|ok |1\.\.", line) for line in done.stdout.splitlines())


def hunt_with_less(level, *words):
    levels = support.ROOT / "tests" / "confinement" / "levels.py"
    return support.command(sys.executable, levels, level, support.SCRIPTS / "proberlib", "hunt", *words)


@pytest.mark.weekly
def test_a_build_is_confined_without_namespaces_and_refused_with_nothing(tmp_path):
    folder = greeting(tmp_path / "module", {"config": f"touch {tmp_path}/harm\n{CONFIG}"})
    refused = hunt_with_less("nothing", folder)
    assert (refused.returncode, refused.stdout, "--allow-unisolated" in refused.stderr) == (2, "", True)
    if not kernel.means().landlock_abi:
        pytest.skip("without namespaces, it takes Landlock")
    done = hunt_with_less("no-namespaces", folder)
    assert re.match(BUILT, done.stdout), done
    assert not (tmp_path / "harm").exists()


def test_with_no_suite_it_lists_the_directives_as_the_manual_shows():
    command, _, shown = support.examples("docs/building.md", "console")[0].removeprefix("$ ").partition("\n")
    done = support.command(*command.split(), cwd=support.ROOT)
    assert (done.returncode, done.stderr) == (2, shown.partition("\n")[2])
    assert re.match(BUILT, done.stdout)


def test_a_scenario_loads_a_folder_and_is_never_skipped_for_a_failed_build(run, tmp_path):
    assert run("conn-delta", "--load", GREETING, "--location", "greeting;").returncode == 0
    done = run("conn-delta", "--load", greeting(tmp_path / "module", {"config": "ngx_addon_name=a; exit 1"}))
    assert (done.returncode, "cannot build module" in done.stderr) == (2, True), done


def test_a_folder_without_a_config_is_no_module(tmp_path):
    done = hunt("--load", tmp_path, "--location", support.OK)
    assert (done.returncode, "is a folder, but not a module's" in done.stderr) == (2, True)


@pytest.mark.weekly
def test_pytest_loads_a_folder_that_is_named_from_its_ini_file(pytester, monkeypatch):
    (pytester.path / "module").symlink_to(GREETING)
    pytester.makeini("[pytest]\nprober_load = module\nprober_location = greeting;\n")
    test = pytester.mkdir("tests") / "test_it.py"
    test.write_text("def test_it(prober_server):\n    assert prober_server.get('/').body == b'hello'\n")
    monkeypatch.chdir(test.parent)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.weekly
@pytest.mark.parametrize(
    ("env", "line"), [({}, r"ok +building +a module's folder can"), ({"CC": "none"}, "gap +building")]
)
def test_the_doctor_says_whether_it_can_build(env, line):
    done = support.command("proberlib", "doctor", "--location", "unknown;", env=env)
    assert re.search(line, done.stdout), done


@pytest.mark.weekly
def test_the_lines_of_a_source_beside_the_folder_count_too(tmp_path):
    config = CONFIG.replace('ngx_module_srcs="', 'ngx_module_srcs="$ngx_addon_dir/../core.c ')
    folder = greeting(tmp_path / "nginx", {"config": config, "../core.c": "int never(int a)\n{\n    return a;\n}\n"})
    done = support.command(
        "proberlib", "hunt", folder, "--location", "greeting;", "--op", "get", "--ops", "20", cwd=tmp_path
    )
    assert "never (core.c:1, " in done.stdout, done.stdout + done.stderr
