"""The plugin as a user meets it: a pytest of its own, on files of theirs."""

import json
import re
import subprocess
import sys

import pytest

from proberlib.probe import procfs
from proberlib.waiting import wait_until
from tests import support

PASS = {"driver.sh": "echo 1..1; echo ok 1"}
SKIP = {"driver.sh": "echo '1..0 # SKIP no redis'"}
OURS_ALONE = ("-p", "proberlib")


@pytest.fixture
def user(pytester, monkeypatch):
    """user(test_source, *flags) runs pytest with no other plugin and with plain assertions, to save time."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *flags):
        support.skip_if_modules_cannot_load(source, *flags)
        if source:
            pytester.makepyfile(test_user=f"import pytest, proberlib\n{source}")
        return pytester.runpytest_subprocess(*OURS_ALONE, "--assert=plain", "--strict-markers", "-W", "error", *flags)

    return run


def section(result, title):
    return re.search(rf"(?s)_ {title} _+\n(.*?)\n(?:_+ \w|===)", result.stdout.str())[1]


def test_leaks_fail_with_their_evidence_and_the_log_but_none_of_our_frames(user):
    result = user(f"""
pytestmark = pytest.mark.prober(load={str(support.LEAKY)!r})

@pytest.mark.prober(location="leak none;")
def test_healthy(prober_server):
    with proberlib.no_growth(prober_server):
        prober_server.get("/")
    proberlib.hunt(prober_server, lambda: prober_server.get("/"), ops=50)

@pytest.mark.prober(location="leak file; leak alert;", allow_log="planted")
def test_descriptor(prober_server):
    with proberlib.no_growth(prober_server, "fds"):
        prober_server.get("/")

@pytest.mark.prober(location="leak timer;")
def test_timer(prober_server):
    proberlib.hunt(prober_server, lambda: prober_server.get("/"), ops=50, settle=50)
""")
    result.assert_outcomes(passed=1, failed=2)
    descriptor, timer = section(result, "test_descriptor"), section(result, "test_timer")
    assert re.search(r"(?s)fds: \d+ -> \d+ is \+1.*/dev/null.*Captured nginx error.log call.*planted alert", descriptor)
    assert "leaky_forgotten_timer" in timer
    assert set(re.findall(r"(\w+\.py):\d+:", descriptor + timer)) == {"test_user.py"}


def test_the_log_is_checked_after_the_test_even_if_it_stopped_the_server(user):
    source = """
@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("path", ["/", None])
def test_it(prober_server, path, stops):
    if path: prober_server.get(path)
    if stops: prober_server.stop()
"""
    result = user(source, f"--prober-load={support.LEAKY}", "--prober-location=leak alert;")
    result.assert_outcomes(passed=4, errors=2)
    assert "planted alert" in section(result, r"ERROR at teardown of test_it\[/-True\]")


@pytest.mark.weekly
def test_a_server_from_the_users_own_fixture_gets_its_log_attached(user):
    result = user("""
@pytest.fixture(scope="module")
def nginx():
    with proberlib.Server.start(location="root /nowhere;") as server:
        yield server

def test_it(nginx):
    for _ in range(60):
        status = nginx.get("/missing").status
    assert status == 200
""")
    assert re.search(r"Captured nginx error.log call -+\n\(10 earlier lines.*\n.*/nowhere/missing", result.stdout.str())


@pytest.mark.weekly
def test_a_marker_beats_a_flag_beats_a_variable_beats_the_ini_file(user, pytester, monkeypatch):
    pytester.makeini("[pytest]\nprober_location = return 200 ini;\nprober_conf = site.conf")
    (pytester.path / "site.conf").write_text(support.conf("@PROBER_LOCATION@", server="add_header X-Conf site;"))
    source = """
def test_plain(prober_server):
    response = prober_server.get("/")
    assert "X-Conf: site" in str(response.head)
    print("saw", response.body.decode())

@pytest.mark.prober(location="return 200 class;", conf=None)
class TestMarked:
    @pytest.mark.prober(location="return 200 marker;")
    def test_nearest(self, prober_server):
        response = prober_server.get("/")
        assert (response.body, "X-Conf" in str(response.head)) == (b"marker", False)
"""

    def seen(*flags):
        result = user(source, "-s", *flags)
        result.assert_outcomes(passed=2)
        return re.search(r"saw (\w+)", result.stdout.str())[1]

    assert seen() == "ini"
    monkeypatch.setenv("PROBER_LOCATION", "return 200 variable;")
    assert (seen(), seen("--prober-location=return 200 flag;")) == ("variable", "flag")


@pytest.mark.weekly
def test_a_conf_in_a_marker_lies_beside_its_test(user, pytester):
    support.write_scenario(pytester.path / "t", {"nginx.conf": support.conf("return 204;")})
    (pytester.path / "t" / "test_it.py").write_text(
        "import pytest\n@pytest.mark.prober(conf='nginx.conf')\n"
        "def test_it(prober_server): assert prober_server.get('/').status == 204"
    )
    user("").assert_outcomes(passed=1)


def test_a_bad_setting_is_named_without_a_traceback(user):
    result = user("""
marks = [{"locaton": ""}, {"location": "nonsense;"}, {"conf": "absent.conf"}, {"allow_log": "("}, {"load": "absent"}]

@pytest.mark.parametrize("n", [pytest.param(0, marks=pytest.mark.prober(**mark)) for mark in marks])
def test_it(prober_server, n): pass
""")
    result.assert_outcomes(errors=5)
    said = [
        "not locaton",
        'unknown directive "nonsense"',
        "absent.conf",
        "not a regular expression",
        "no module absent",
    ]
    result.stdout.fnmatch_lines([f"*{text}*" for text in said])
    assert not re.search(r"\.py:\d+|During handling", result.stdout.str())


@pytest.mark.weekly
@support.needs("valgrind")
def test_the_fixture_under_valgrind(user):
    source = """
def test_healthy(prober_server): prober_server.get("/")

@pytest.mark.prober(location="leak use_after_free;")
def test_faulty(prober_server): prober_server.get("/")
"""
    result = user(source, "--prober-valgrind", f"--prober-load={support.LEAKY}")
    result.assert_outcomes(passed=2, errors=1)
    assert "Invalid read" in section(result, "ERROR at teardown of test_faulty")


@pytest.mark.parametrize("flags", [(), support.weekly(("-p", "xdist", "-n2"))], ids=["alone", "xdist"])
def test_scenarios_run_as_tests_and_share_one_outcomes_file(user, pytester, flags):
    fails = {"driver.sh": "sleep 100 & echo 'not ok 1 - it leaks'; exit 1"}
    half = {"driver.sh": "echo 'ok 1 # SKIP no heap'"}
    for name, files in {"a": PASS, "b": fails, "c": SKIP, "d": half, "e": {**fails, "weekly": ""}}.items():
        support.write_scenario(pytester.path / "t" / name, files)
    chosen = ("--prober-scenarios=t", "--prober-scenarios=conn-delta", "-k", "not weekly", "--prober-max-memory=1G")
    result = user("def test_own(): pass", *chosen, *flags)
    result.assert_outcomes(passed=4, failed=1, skipped=1)
    assert re.search(
        r"(?s)not ok 1 - it leaks.*kept in.*# rerun: .* run \S+/t/b .*--max-memory 1G", result.stdout.str()
    )
    result.stdout.fnmatch_lines(["d skipped a check: no heap"])

    outcomes = json.loads((pytester.path / "prober.out" / "outcomes.json").read_text())["outcomes"]
    assert [outcome["name"] for outcome in outcomes] == ["a", "b", "c", "d", "conn-delta"]
    assert (outcomes[1]["status"], outcomes[1]["memory"]["limit"], len(outcomes[1]["reaped"])) == ("failed", 1 << 30, 1)
    assert all((pytester.path / "prober.out" / outcome["log"]).is_file() for outcome in outcomes)


@pytest.mark.weekly
def test_scenarios_are_collected_only_when_asked(user, pytester):
    support.write_scenario(pytester.path / "t" / "a", PASS)

    def collected(*flags):
        return [line for line in user("def test_own(): pass", "--co", "-q", *flags).outlines if "::" in line]

    assert collected() == ["test_user.py::test_own"]
    pytester.makeini("[pytest]\nprober_scenarios = t")
    assert collected() == ["test_user.py::test_own", "scenarios::a"]
    assert collected("test_user.py") == ["test_user.py::test_own"]
    assert not (pytester.path / "prober.out").exists()
    assert user("", "--prober-scenarios=absent").ret == pytest.ExitCode.USAGE_ERROR


def test_a_run_whose_scenarios_all_skip_fails(user, pytester):
    support.write_scenario(pytester.path / "a", SKIP)
    result = user("", "--prober-scenarios=a")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["nothing ran: *"])


@pytest.mark.parametrize("kind", ["fixture", "scenario"])
def test_no_server_outlives_a_killed_pytest(pytester, monkeypatch, kind):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pids = pytester.path / "pids"
    support.write_scenario(pytester.path / "s", {"driver.sh": f"echo $PROBER_SERVER_PID >{pids}; sleep 100"})
    pytester.makepyfile(f"""
        import time
        def test_fixture(prober_server):
            print(prober_server.pid, file=open({str(pids)!r}, "w"), flush=True)
            time.sleep(100)
    """)
    command = [sys.executable, "-m", "pytest", *OURS_ALONE, "--assert=plain", "--prober-scenarios=s", "-k", kind]
    pids.touch()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as running:
        try:
            master = int(wait_until(pids.read_text, 60))
            family = [master, *procfs.children(master)]
        finally:
            running.kill()
    assert len(family) == 2
    assert wait_until(lambda: not any(map(procfs.is_alive, family)), 10)


def test_an_unrelated_run_is_the_same_and_loads_only_the_declarations(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    support.write_scenario(pytester.path / "looks-like-one", PASS)
    pytester.makeconftest("""
        import sys
        def pytest_unconfigure():
            print(*sys.modules, file=sys.stderr)
    """)
    pytester.makepyfile("def test_passes(): pass\ndef test_fails(): assert 1 == 2")
    without, with_it = (pytester.runpytest_subprocess(*flags) for flags in ((), OURS_ALONE))

    def output(result):
        # pytest itself lists the plugins that are installed.
        return [line for line in result.outlines[:-1] if not line.startswith("plugins: ")]

    assert output(with_it) == output(without)
    added = set(with_it.stderr.str().split()) - set(without.stderr.str().split())
    assert {name for name in added if name.partition(".")[0] not in sys.stdlib_module_names} == {
        "proberlib",
        "proberlib.pytest_plugin",
        "proberlib.pytest_support",
        "proberlib.pytest_support.declared",
    }


@pytest.mark.weekly
def test_the_examples_in_the_manual(user):
    examples = support.examples("docs/pytest.md", "python")
    user("\n".join(examples)).assert_outcomes(passed=3)


needs_native_toml = pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 9 brought native TOML settings")


@pytest.mark.weekly
@needs_native_toml
@pytest.mark.parametrize(
    "settings",
    [
        'prober_scenarios = "slow"\nprober_timeout = 0.5\nprober_max_memory = 1073741824\nprober_valgrind = false',
        'prober_scenarios = ["slow"]\nprober_timeout = "0.5s"\nprober_max_memory = "1G"\nprober_load = []',
        'prober_scenarios = ["slow"]\nprober_timeout = 1\nprober_max_memory = "1G"\n'
        'prober_load = "ngx_http_echo_module.so"',
    ],
)
def test_toml_settings_may_have_their_natural_types(pytester, settings):
    support.skip_if_modules_cannot_load(settings)
    support.write_scenario(pytester.path / "slow", {"driver.sh": "sleep 60"})
    pytester.makepyprojecttoml(f"[tool.pytest]\n{settings}")
    pytester.runpytest_subprocess().stdout.fnmatch_lines(["*slow: timeout after*limit 1 GiB*"])


@pytest.mark.weekly
@needs_native_toml
@pytest.mark.parametrize("setting", ["timeout = 0", "timeout = true", "max_memory = 512", "valgrind = 1", "load = 1"])
def test_a_wrong_toml_setting_is_a_usage_error(pytester, setting):
    pytester.makepyprojecttoml(f'[tool.pytest]\nprober_scenarios = "conn-delta"\nprober_{setting}')
    done = pytester.runpytest_subprocess()
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert setting.split()[0] in done.stderr.str().replace("-", "_")


@pytest.mark.weekly
def test_a_known_cause_is_accepted_by_a_marker_or_by_setup_cfg(user, pytester):
    pytester.makefile(".cfg", setup="[proberlib]\naccept = leaky_plant_mmap\n")
    result = user(f"""
pytestmark = pytest.mark.prober(load={str(support.LEAKY)!r})

@pytest.mark.parametrize("_", [
    pytest.param(0, marks=pytest.mark.prober(location="leak malloc;", accept="leaky_plant_malloc")),
    pytest.param(1, marks=pytest.mark.prober(location="leak mmap;")),
    pytest.param(2, marks=pytest.mark.prober(location="leak malloc;")),
])
def test_it(prober_server, _):
    proberlib.hunt(prober_server, ops=20, settle=50)
""")
    result.assert_outcomes(passed=2, failed=1)
    assert "test_it[2]" in result.stdout.str()
