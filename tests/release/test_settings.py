"""The release's variables, setup.cfg keys and pytest settings keep their effect."""

import json
import os
import shutil
import socket
import sys

import pytest

from tests import support

PASSES = "echo 1..1; echo ok 1"
RULE = "name a\nsend GET / HTTP/1.0\\r\\n\\r\\n\nexpect status=200\n"


def as_variables(_folder, settings):
    return {f"PROBER_{name.upper()}": value for name, value in settings.items()}


def as_setup_cfg(folder, settings):
    (folder / "setup.cfg").write_text("[proberlib]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
    return {"PROBER_NGINX": ""}


@pytest.mark.parametrize("give", [support.weekly(as_variables), as_setup_cfg])
@support.NEEDS_A_COPY
def test_the_settings_of_a_suite(tmp_path, run, give):
    own_nginx = shutil.copy(support.NGINX, tmp_path / "own-nginx")
    sees = f"""{PASSES}; [[ /proc/$PROBER_SERVER_PID/exe -ef {own_nginx} ]]
        prober_slope_check $AT heap_chunks / 0 1 999 && exit 1 || true"""
    skips = "echo '1..0 # SKIP no'"
    for name, script in {"a": sees, "b": "exit 1", "c": skips, "d": "exit 1", "e": skips, "f": "exit 1"}.items():
        support.write_scenario(tmp_path / "t" / name, {"driver.sh": script})
    support.write_scenario(tmp_path / "t" / "0", {"driver.sh": "exit 1", "weekly": ""})
    settings = {"nginx": str(own_nginx), "tunables": "0", "jobs": "2", "lane": "pr", "shard": "1/2", "junit": "j.xml"}
    settings |= {
        "no_skips": "1",
        "allow_skip": "c",
        "output": "out",
        "max_memory": "1G",
        "memory_mechanism": "watchdog",
    }
    done = run("t", env=give(tmp_path, settings))
    outcomes = json.loads((tmp_path / "out" / "outcomes.json").read_text())["outcomes"]
    assert [(o["name"], o["status"]) for o in outcomes] == [("a", "passed"), ("c", "skipped"), ("e", "skipped")], done
    assert (outcomes[0]["memory"]["limit"], outcomes[0]["memory"]["mechanism"]) == (1 << 30, "watchdog")
    assert (done.returncode, done.red) == (1, [3])
    assert (tmp_path / "j.xml").read_text().count("<testcase ") == 3
    assert (tmp_path / "out" / "logs" / "a.log").is_file() and (tmp_path / "out" / "logs" / "a.error.log").is_file()
    assert run("t", env=give(tmp_path, {"jobs": "0"})).returncode == 2


def test_a_flag_beats_a_variable_which_beats_setup_cfg(tmp_path):
    def status(*flags, **env):
        return support.command("proberlib", "bound", *flags, "--", "sleep", "0.3", env=env, cwd=tmp_path).returncode

    as_setup_cfg(tmp_path, {"timeout": "0.01"})
    assert [status(), status(PROBER_TIMEOUT="1m"), status("--timeout=0.01", PROBER_TIMEOUT="1m")] == [124, 0, 124]


def test_the_variables_that_scripts_get(run_scenario):
    for_driver = "RESOLVED_PORT SERVER_PID SERVER_BIN PREFIX ERROR_LOG SCENARIO LIB CLIENT SANITIZED FLAVOR VERSION"
    for_driver += " BUILD LOAD PROBE"
    files = {
        "requires": '#!/bin/sh\ntest -d "$1" && test "$2" = nginx && test -n "$3" && test -x ./prober',
        "env": "prober_make_prefix; PROBER_TIMEOUT_SCALE=10",
        "driver.sh": "".join(f": ${{PROBER_{name}:?}}\n" for name in for_driver.split())
        + f"[[ $PROBER_BACKEND_PORT$PROBER_BACKEND_JOURNAL == '' && $PROBER_TIMEOUT_SCALE == 10 ]]; {PASSES}",
    }
    done = run_scenario(files, "--load", support.LEAKY, "--no-skips")
    assert done.returncode == 0, done


def holds(*texts):
    return "".join(f'grep -qF -- "{text}" "$PROBER_PREFIX/conf/nginx.conf"\n' for text in texts) + PASSES


ALERT = f'echo "2026/01/01 00:00:00 [alert] 1#1: planted" >>"$PROBER_ERROR_LOG"; {PASSES}'
DAEMON = support.conf().replace("daemon off;", "daemon on;\npid @PREFIX@/nginx.pid;")
ZONE = "limit_req_zone $uri zone=given:64k rate=1r/s;"
NEEDS = {
    "ALLOW_LOG": ("plant(ed)+", {"driver.sh": ALERT}),
    "ALLOW_MULTIWORKER": ("1", {"nginx.conf": support.conf(workers=2)}),
    "DAEMON_MODE": ("on", {"nginx.conf": DAEMON}),
    "CONF": ("case/other.conf", {"nginx.conf": None, "other.conf": support.conf()}),
    "RULES": ("case/*.other", {"driver.sh": None, "a.other": RULE}),
    "LOCATION": ("return 204;", {"nginx.conf": support.conf("@PROBER_LOCATION@"), "driver.sh": holds("return 204;")}),
    "HTTP": (ZONE, {"nginx.conf": support.conf(http="@PROBER_HTTP@"), "driver.sh": holds("zone=given")}),
    "PROBE_ZONE": (ZONE, {"nginx.conf": support.conf(http="@PROBE_ZONE@"), "driver.sh": holds("zone=given")}),
    "BACKEND_ALLOW_EXIT": ("1", {"env": "true & PROBER_BACKEND_PID=$!; wait"}),
}


@pytest.mark.parametrize("name", support.weekly_except(NEEDS, "ALLOW_LOG", "CONF"))
def test_a_scenario_passes_only_with_its_variable(run_scenario, name):
    value, files = NEEDS[name]
    files = {"driver.sh": PASSES, **files}
    done = run_scenario(files, env={f"PROBER_{name}": value})
    assert (done.returncode, run_scenario(files).returncode) == (0, 1), done


def test_tls_and_a_given_port_and_prefix(run_scenario, tmp_path, tls):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    for name in ("conf", "logs"):
        (tmp_path / "prefix" / name).mkdir(parents=True)
    env = {"PROBER_TLS": "1", "PROBER_PORT": str(port), "PROBER_PREFIX": "prefix"}
    done = run_scenario({"nginx.conf": support.conf(**tls), "a.rule": RULE}, env=env)
    assert done.returncode == 0, done
    assert f"127.0.0.1:{port} " in (tmp_path / "prefix" / "conf" / "nginx.conf").read_text()


def test_the_programs_that_variables_name(run_scenario, tmp_path):
    scripts = {
        "wrapper": 'touch "$0.ran"; shift; exec "$@"',
        "fakesrv": f"""exec {sys.executable} -c '
import signal, socket, sys
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], file=open(sys.argv[sys.argv.index("-portfile") + 1], "w"), flush=True)
signal.pause()' "$@" """,
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    files = {"backend": "", "nginx.conf": support.conf(main="# to @BACKEND_PORT@ in @BUILD_OBJS@")}
    files["driver.sh"] = holds("to ${PROBER_BACKEND_PORT:?} in /")
    env = {"PROBER_VALGRIND": str(tmp_path / "wrapper"), "PROBER_FAKESRV": "./fakesrv"}
    done = run_scenario(files, "--no-skips", env=env)
    assert (done.returncode, (tmp_path / "wrapper.ran").exists()) == (0, True), done


@pytest.mark.weekly
def test_a_source_build_and_its_probe_module(run_scenario, tmp_path):
    support.skip_if_modules_cannot_load(support.LEAKY)
    objs = tmp_path / "root" / ".build" / "nginx-1.31.3" / "objs"
    objs.mkdir(parents=True)
    shutil.copy(support.NGINX, objs / "nginx")
    os.utime(shutil.copy(support.LEAKY, objs), (0, 0))
    (tmp_path / "root" / "src").mkdir()
    (tmp_path / "root" / "src" / "ngx_test_probe.c").touch()
    files = {"driver.sh": holds("leaky_probe;", str(objs / support.LEAKY.name))}
    env = {**support.LEAKY_PROBE, "PROBER_MODULE": support.LEAKY.name, "PROBER_NGINX": ""}
    for more, status in [
        ({"PROBER_ROOT": "root"}, 1),
        ({"PROBER_ROOT": "root", "PROBER_ALLOW_STALE_SO": "1"}, 0),
        ({"PROBER_BUILD": str(objs.parent), "PROBER_ALLOW_STALE_SO": "1"}, 0),
    ]:
        done = run_scenario(files, env=env | more)
        assert done.returncode == status, done


@pytest.mark.parametrize("name", ["PROBE_TIMEOUT", "PROBE_ATTEMPTS"])
def test_the_helpers_read_their_variables(run_scenario, name):
    done = run_scenario({"driver.sh": f"PROBER_{name}=many prober_slope_check $AT fds / 1 1 0"})
    assert (done.returncode, f"PROBER_{name}" in done.stderr) == (1, True), done


def as_marker(pytester, settings):
    return f"pytestmark = pytest.mark.prober(**{settings!r})", []


def as_flags(pytester, settings):
    return "", [f"--prober-{name.replace('_', '-')}={value}" for name, value in settings.items()]


def as_ini(pytester, settings):
    pytester.makeini("[pytest]\n" + "".join(f"prober_{name} = {value}\n" for name, value in settings.items()))
    return "", []


@pytest.mark.parametrize("give", [as_marker, support.weekly(as_flags), support.weekly(as_ini)])
def test_the_settings_of_the_pytest_fixture(pytester, monkeypatch, give):
    support.skip_if_modules_cannot_load(support.LEAKY)
    monkeypatch.delenv("PROBER_NGINX")
    own_nginx = shutil.copy(support.NGINX, pytester.path / "own-nginx")
    conf = support.conf("@PROBER_LOCATION@", http="@PROBER_HTTP@", server="location /conf { return 204; }")
    settings = {"nginx": str(own_nginx), "load": str(support.LEAKY), "conf": str(pytester.makefile(".conf", conf))}
    settings |= {"location": "leak alert;", "http": "add_header X-A b;", "allow_log": "planted"}
    mark, flags = give(pytester, settings)
    pytester.makepyfile(f"""
        import os, pytest
        {mark}
        def test_it(prober_server):
            assert os.path.samefile(f"/proc/{{prober_server.pid}}/exe", {str(own_nginx)!r})
            assert b"X-A: b" in prober_server.get("/").head
            assert prober_server.get("/conf").status == 204
    """)
    pytester.runpytest_subprocess(*flags).assert_outcomes(passed=1)


@pytest.mark.weekly
@pytest.mark.parametrize("give", [as_flags, as_ini])
def test_the_settings_of_scenarios_under_pytest(pytester, give):
    support.write_scenario(pytester.path / "t" / "slow", {"driver.sh": "sleep 60"})
    _, flags = give(pytester, {"scenarios": "t", "output": "out", "timeout": "0.5", "max_memory": "1G"})
    done = pytester.runpytest_subprocess("-rf", *flags)
    done.stdout.fnmatch_lines(["FAILED scenarios::slow*"])
    (outcome,) = json.loads((pytester.path / "out" / "outcomes.json").read_text())["outcomes"]
    assert (outcome["status"], outcome["memory"]["limit"]) == ("timeout", 1 << 30)


@pytest.mark.weekly
def test_pytest_still_takes_valgrind_in_each_way(pytester):
    pytester.makeini("[pytest]\nprober_valgrind = true")
    pytester.makepyfile("""
        import pytest
        @pytest.mark.prober(valgrind=None, timeout=5, max_memory="1G")
        def test_it(prober_server):
            assert b"valgrind" not in open(f"/proc/{prober_server.pid}/maps", "rb").read()
    """)
    pytester.runpytest_subprocess("--strict-config", "--prober-valgrind").assert_outcomes(passed=1)
