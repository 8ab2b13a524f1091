"""What a scenario's folder may hold, the order of its steps, and how they make a verdict."""

import pytest

from tests import support
from tests.scenario.drivers import (
    DAEMON_CONF,
    PASS,
    RULE,
    assert_bailed,
    assert_held,
    asserting,
    noted,
    outcome_of,
    probe_module_weekly,
)


def test_requires_gets_its_arguments_in_the_kit_directory(run_scenario, tmp_path):
    requires = '#!/bin/sh\ntest -x ./prober -a -r lib.sh && echo "$@"; echo more >&2; exit 3\n'
    files = {"requires": requires, "env": "echo env ran", **PASS}
    result = run_scenario(files, "--flavor", "nginx", "--nginx-version", "1.2.3-testkit")
    assert (result.returncode, result.stdout) == (0, f"1..0 # SKIP {tmp_path}/case nginx 1.2.3-testkit\n# more\n")
    assert outcome_of(result)["status"] == "skipped"


def test_requires_comes_before_the_build(run_scenario, run, tmp_path):
    for missing in {"PROBER_NGINX": "/nowhere/nginx"}, {"PROBER_MODULE": "absent_module"}:
        skipped = run_scenario({"requires": "exit 1", **PASS}, env=missing)
        assert (skipped.returncode, skipped.stdout) == (0, "1..0 # SKIP the scenario's requirements are not met\n")
        (tmp_path / "case/requires").chmod(0o644)
        ignored = run(tmp_path / "case", env=missing)
        assert_bailed(ignored, *missing.values())
        assert "requires is ignored" in ignored.stderr


def test_loose_tap_passes_through_and_a_met_requirement_is_silent(run_scenario):
    tap = "    not ok 1 - a child's\nnot ok 1 # TODO later\nok 2\n1..2\n"
    result = run_scenario({"requires": "echo chatter", "driver.sh": f'printf "{tap}"; echo aside >&2'})
    assert (result.returncode, result.stdout) == (0, tap)
    assert result.stderr.startswith("aside\n# case: passed") and "warning" not in result.stderr


def test_a_silent_pass_stands_with_a_warning(run_scenario):
    result = run_scenario({"driver.sh": "echo 'not ok' >&2"})
    assert (result.returncode, result.stdout) == (0, ""), result
    assert outcome_of(result)["warnings"] == ["the driver exited 0 without printing a test line"]


@pytest.mark.parametrize(
    ("tap", "reason"),
    [
        ("1..3\nok 1\n", "ran 1 of the 3 tests that it planned"),
        support.weekly("1..2\nok 1\nok 1\n", "printed test number 1 twice"),
        ("ok 1\nnot ok 2 - leak", "printed `not ok 2 - leak`"),
        support.weekly("1..1\nBail out! no server\n", "printed `Bail out! no server`"),
    ],
)
def test_an_exit_status_of_0_does_not_outvote_the_drivers_own_tap(run_scenario, tap, reason):
    result = run_scenario({"env": "echo ok; echo ok", "driver.sh": f"printf '{tap}'"})
    assert (result.returncode, result.stdout.strip()) == (1, f"ok\nok\n{tap}".strip()), result
    assert outcome_of(result)["reason"] == f"the driver exited 0, but it {reason}"


@pytest.mark.parametrize(("planned", "status"), [(2, 0), (3, 1)])
def test_a_nested_run_counts_as_one_test(run_scenario, planned, status):
    rule = "name a\nsend GET / HTTP/1.0\\r\\n\\r\\n\nexpect status=200\n"
    nested = """./prober -p "$PROBER_RESOLVED_PORT" "$PROBER_SCENARIO/a.rule" | sed 's/^/# prober: /'"""
    result = run_scenario({"a.rule": rule * 2, "driver.sh": f"echo 1..{planned}; echo ok 1; {nested}"})
    assert (result.returncode, "# prober: ok 2 - a" in result.stdout) == (status, True), result


ALERTS = 'echo "2026/01/01 00:00:00 [alert] 1#1: planted" >>"$PROBER_ERROR_LOG"'


@pytest.mark.parametrize(
    ("driver", "why"),
    [
        ("echo 1..1; printf 'ok 1'; exit 7", "exit code 7"),
        support.weekly("echo 1..1; echo ok 1; kill -KILL $$", "killed by SIGKILL"),
        (f"echo 1..1; echo ok 1; {ALERTS}", "error log"),
        support.weekly(f"echo 1..0; {ALERTS}", "error log"),
        ("echo 1..1; echo 'ok 1 # SKIP no redis'", "skipped but not allowlisted: no redis"),
    ],
)
def test_the_tap_of_a_failed_scenario_never_reads_as_a_pass(run_scenario, driver, why):
    result = run_scenario({"driver.sh": driver}, "--no-skips")
    last = result.stdout.splitlines()[-1]
    assert (result.returncode, result.red, last.startswith("Bail out! "), why in last) == (1, [], True, True), result


def test_a_skip_is_no_pass_even_after_output_from_env(run_scenario):
    result = run_scenario({"env": "echo '# starting'", "driver.sh": "echo '1..0 # Skipped: no redis'"})
    assert result.returncode == 0 and outcome_of(result)["status"] == "skipped", result


@probe_module_weekly
def test_rule_files_go_to_one_client_in_order(run_scenario, source):
    files = {
        "b.rule": RULE.replace("a request", "second") + "no_error_log alert\n",
        "a.rule": RULE,
        "c.rule.fixture": "?",
    }
    result = run_scenario(files, env=source)
    assert (result.returncode, result.stdout) == (0, "1..2\nok 1 - a request\nok 2 - second\n"), result
    leaking = run_scenario({"nginx.conf": support.conf("leak file;")}, "--load", support.LEAKY, env=source)
    assert (leaking.returncode, leaking.red) == (1, [1, 2]), leaking


def test_rule_files_beside_a_driver_are_only_data(run_scenario):
    assert run_scenario({"a.rule": "not a rule file", **PASS}).returncode == 0


@pytest.mark.parametrize("named", [{}, {"PROBER_CONF": "other/a.conf", "PROBER_RULES": "none/*.rule other/*.rule"}])
def test_an_empty_folder_falls_back_on_the_variables(run_scenario, tmp_path, named):
    conf, rule = ("other/a.conf", "other/a.rule") if named else ("conf/prober.conf", "rules/a.rule")
    for name, text in (conf, support.conf()), (rule, RULE):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    result = run_scenario({"nginx.conf": None}, env=named)
    assert (result.returncode, result.stdout) == (0, "1..1\nok 1 - a request\n"), result


def test_its_own_conf_beats_the_variable(run_scenario):
    assert run_scenario(PASS, env={"PROBER_CONF": "/nowhere.conf"}).returncode == 0


def test_what_is_missing_is_named(run_scenario, run, tmp_path):
    assert_bailed(run_scenario({}), "nothing to assert")
    assert_bailed(run_scenario({"a.rule": RULE, **PASS}, env={"PROBER_TIMEOUT_SCALE": "0"}), "PROBER_TIMEOUT_SCALE")
    (tmp_path / "case/nginx.conf").unlink()
    assert_bailed(run(tmp_path / "case"), "no conf template")
    (tmp_path / "case/driver.sh").chmod(0o644)
    assert_bailed(run(tmp_path / "case"), "driver.sh is not executable", "chmod +x")


def test_what_a_driver_is_given(run_scenario, tmp_path):
    driver = f"""
        is "$# $INHERITED $PROBER_SCENARIO" "0 yes {tmp_path}/case"
        is "$PROBER_SANITIZED $MALLOC_PERTURB_ $MALLOC_CHECK_" "0 165 3"
        is "$ASAN_OPTIONS" detect_leaks=0:detect_odr_violation=0:halt_on_error=1:abort_on_error=1:verbosity=0
        is "[$PROBER_BACKEND_PORT$PROBER_BACKEND_JOURNAL$PROBER_MODULE]" "[]"
        is "$PROBER_TIMEOUT_SCALE $PROBER_PORT" "10 $PROBER_RESOLVED_PORT"
        gives 0 test ./prober -ef "$PROBER_CLIENT" -a lib.sh -ef "$PROBER_LIB" -a ! . -ef "$PROBER_SCENARIO"
        gives 0 test "/proc/$PROBER_SERVER_PID/exe" -ef "$PROBER_SERVER_BIN"
        like "$(tr -d '\\0' <"/proc/$PROBER_SERVER_PID/cmdline")" "master process"
        like "$PROBER_PREFIX" "^{tmp_path}/prober\\."
        gives 0 test -f "$PROBER_PREFIX/logs/conftest" -a -f "$PROBER_PREFIX/logs/server.err"
        echo "# prefix=$PROBER_PREFIX"

        # Helpers work from any directory, whatever lies in it.
        cd "$PROBER_SCENARIO"
        like "$(prober_probe_pid $AT)" '^[0-9]+$'
        prober -p "$PROBER_RESOLVED_PORT" a.rule | sed 's/^/# /'
    """
    env = {"INHERITED": "yes", "ASAN_OPTIONS": "verbosity=0", "PROBER_TIMEOUT_SCALE": "010", "TMPDIR": str(tmp_path)}
    result = run_scenario({"driver.sh": asserting(driver), "a.rule": RULE, "socket.py": "1/0"}, env=env)
    assert_held(result)
    assert not (tmp_path / noted(result, "prefix")).exists()


def test_a_preset_prefix_is_neither_populated_nor_deleted(run_scenario, tmp_path):
    prefix = tmp_path / "mine"
    prefix.mkdir()
    assert_bailed(run_scenario(PASS, env={"PROBER_PREFIX": "mine"}), "must hold conf/ and logs/")
    (prefix / "conf").mkdir()
    (prefix / "logs").mkdir()
    assert run_scenario(PASS, env={"PROBER_PREFIX": "mine"}).returncode == 0
    assert "start worker process" in (prefix / "logs/error.log").read_text()


@pytest.mark.weekly
def test_a_driver_can_run_another_scenario(run_scenario, tmp_path):
    inner = support.write_scenario(tmp_path / "inner", {"a.rule": RULE})
    assert_held(run_scenario({"driver.sh": asserting(f"proberlib run {inner}; is $(get /) ok")}))


def test_a_python_driver(run_scenario):
    result = run_scenario({"driver.py": "import proberlib\nprint('ok 1 -', proberlib.Server.current().get().status)"})
    assert (result.returncode, result.stdout) == (0, "ok 1 - 200\n")


def test_a_bom_and_other_line_ends_give_the_same_result(run_scenario, run, tmp_path):
    files = {
        "nginx.conf": support.conf(),
        "requires": '#!/bin/sh\nif [ -f "$(dirname "$0")/env" ]; then\n  exit 0\nfi\nexit 1\n',
        "env": "export WORD=plain\nPROBER_ALLOW_LOG=planted\n",
        "driver.sh": support.PREAMBLE + asserting('is "$WORD" plain\necho "[alert] planted" >>"$PROBER_ERROR_LOG"'),
    }
    assert_held(run_scenario({name: "\ufeff" + text.replace("\n", "\r\n") for name, text in files.items()}))
    assert_held(run_scenario({name: text.replace("\n", "\r") for name, text in files.items()}))
    for name in "nginx.conf", "env":
        (tmp_path / "case" / name).write_text(files[name], encoding="utf-16")
        assert_bailed(run(tmp_path / "case"), name, "UTF-16")


@pytest.mark.parametrize("name", ["with blanks & [odd] 'signs' é", "/".join(["long" * 25] * 4)], ids=["blanks", "long"])
def test_odd_paths(run, tmp_path, name):
    folder = tmp_path / name
    conf = DAEMON_CONF.replace(support.OK, "root @PREFIX@/logs;")
    files = {
        "nginx.conf": "load_module @BUILD_OBJS@/ngx_http_echo_module.so;\n" * (not support.OTHER_NGINX) + conf,
        "env": "PROBER_DAEMON_MODE=on\n",
        "requires": '#!/bin/sh\ntest -d "$1" -a -x "$PROBER_BUILD/objs/nginx"',
        "a.rule": RULE.replace("GET /", "GET /conftest"),
    }
    result = run(support.write_scenario(folder / "case", files), env={"TMPDIR": str(folder)})
    assert (result.returncode, result.stdout) == (0, "1..1\nok 1 - a request\n"), result
    assert [path.name for path in folder.iterdir()] == ["case"]
