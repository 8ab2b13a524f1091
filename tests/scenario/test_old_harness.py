"""The shell harness's build layout and command line, and our console scripts in the place of its functions."""

import os
import re
import shutil

import pytest

from tests import support
from tests.scenario.drivers import PASS, RULE, assert_bailed, assert_held, asserting

MODULE = {**support.LEAKY_PROBE, "PROBER_MODULE": support.LEAKY.name}


@pytest.fixture
def run_old(tmp_path, monkeypatch):
    """run_old(files, *words) is bin/run-scenario.sh, with no nginx named."""
    monkeypatch.delenv("PROBER_NGINX")

    def run(files, *words, env=None):
        folder = support.write_scenario(tmp_path / "case", files)
        done = support.command(support.ROOT / "bin/run-scenario.sh", folder, *words, env=env, cwd=tmp_path)
        return support.Run(done.returncode, done.stdout, done.stderr, tmp_path / "prober.out")

    return run


@pytest.mark.parametrize(
    ("words", "folder"), [support.weekly((), "nginx-1.31.3"), (("angie", "1.12.0-testkit"), "angie-1.12.0-testkit")]
)
def test_a_source_build_under_the_root(run_old, tmp_path, words, folder):
    objs, program = tmp_path / "root/.build" / folder / "objs", folder.partition("-")[0]
    objs.mkdir(parents=True)
    shutil.copy(support.NGINX, objs / program)
    shutil.copy(support.LEAKY, objs)
    driver = f"""
        is "$PROBER_SERVER_BIN" {objs}/{program}
        like "$(cat "$PROBER_PREFIX/conf/nginx.conf")" '^load_module {objs}/{support.LEAKY.name};.*# {objs}'
        like "$(get /__probe)" cycle_used
        prober_signal_wait HUP "$PROBER_SERVER_PID" $AT 5000
        prober_drain_wait "$PROBER_SERVER_PID" 1 5000
    """
    files = {
        "requires": f'[ "$2-$3 $PROBER_BUILD" = "{folder} {objs.parent}" ]',
        "nginx.conf": support.conf(main="# @BUILD_OBJS@"),
        "driver.sh": asserting(driver),
    }
    result = run_old(files, *words, env={**MODULE, "PROBER_ROOT": "root"})
    assert_held(result)
    assert "warning" not in result.stderr


@pytest.mark.weekly
def test_a_build_that_is_not_there_is_not_replaced_by_another_nginx(run_old):
    assert_bailed(run_old(PASS, "nginx", "9.9", env={"PROBER_ROOT": "."}), ".build/nginx-9.9/objs/nginx")
    named = run_old(PASS, "nginx", "9.9", env={"PROBER_NGINX": str(support.NGINX)})
    assert named.returncode == 0 and re.search(r"warning: ran nginx [\d.]+, not nginx-9\.9", named.stderr), named


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ({"driver.sh": "exit 7"}, 7),
        support.weekly({"a.rule": "nonsense"}, 2),
        support.weekly({"a.rule": RULE}, 0),
        support.weekly({}, 1),
    ],
)
def test_the_exit_status_is_the_drivers_own(run_old, files, status):
    assert run_old(files, "--nginx", support.NGINX).returncode == status


def test_no_folder_is_a_usage_error():
    done = support.command(support.ROOT / "bin/run-scenario.sh")
    assert done.returncode == 2 and "usage" in done.stdout + done.stderr


def test_the_documented_lines_hand_the_old_functions_to_our_scripts(serve, tmp_path):
    (recipe,) = [sh for sh in support.examples("docs/shell-harness.md", "sh") if sh.startswith("# At the end of ")]
    old_functions = "".join(
        f"prober_{name}() {{ exit 99; }}\n" for name in ("slope_check", "signal_wait", "drain_wait")
    )
    (tmp_path / "lib.sh").write_text(old_functions + recipe)
    driver = """
        prober_slope_check $AT cycle_used / 2 10 0
        gives 1 prober_slope_check $AT cycle_used /leak 2 10 0
        prober_signal_wait HUP "$PROBER_SERVER_PID" $AT 5000
        prober_drain_wait "$PROBER_SERVER_PID" 1 5000
    """
    server = serve(probe=True, server="location /leak { leak cycle; }")
    env = {"PROBER_LIB": f"{tmp_path}/lib.sh", "PROBER_RESOLVED_PORT": str(server.port)}
    env |= {"PROBER_SERVER_PID": str(server.pid), "PATH": f"{support.SCRIPTS}:{os.defpath}"}
    assert_held(support.command("/usr/bin/env", "bash", "-c", support.PREAMBLE + asserting(driver), env=env))
