"""The fake upstream of a `backend` file, and one that `env` starts itself."""

import shlex
import sys
from pathlib import Path

import pytest

from tests import support
from tests.process.trees import existing
from tests.scenario.drivers import PASS, assert_bailed, assert_held, asserting, noted, outcome_of

PROXY = support.conf("proxy_pass http://127.0.0.1:@BACKEND_PORT@;")
OWN_BACKEND = 'sleep 300 & PROBER_BACKEND_PID=$!; export OWN=$!; echo "# pid=$!"\n'


@pytest.fixture
def fakesrv(tmp_path):
    command = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("fakesrv.py"))])
    (tmp_path / "upstream").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (tmp_path / "upstream").chmod(0o755)
    return {"PROBER_FAKESRV": "./upstream"}


def test_nginx_reaches_it_and_it_sees_one_connection_of_ours(run_scenario, fakesrv):
    driver = """
        is "$(get /)" scripted
        is "$PROBER_BACKEND_JOURNAL" "$PROBER_PREFIX/backend.jsonl"
        is "$PROBER_BACKEND_PORT" "$(cat "$PROBER_PREFIX/backend.port")"
        is "$(grep -c '"ev":"accept"' "$PROBER_BACKEND_JOURNAL")" 2
        gives 0 test -x ./fakesrv
        echo "# pid=$(prober_probe_field "$(cat "$PROBER_BACKEND_JOURNAL")" pid)"
        echo >"$PROBER_PREFIX/backend.err"
        trap prober_cleanup EXIT
    """
    result = run_scenario({"backend": "scripted\r\n", "nginx.conf": PROXY, "driver.sh": asserting(driver)}, env=fakesrv)
    assert_held(result)
    assert not existing([noted(result, "pid")]) and outcome_of(result)["reaped"] == []


def test_a_driver_can_start_and_stop_one(run_scenario, fakesrv):
    driver = """
        prober_backend_start absent
        is "$PROBER_BACKEND_PORT" ""
        prober_backend_start "$PROBER_SCENARIO/script"
        prober_wait_listen 127.0.0.1 "$PROBER_BACKEND_PORT" 0
        prober_backend_scrape
        prober_backend_stop
        gives 1 prober_wait_listen 127.0.0.1 "$PROBER_BACKEND_PORT" 0
    """
    assert_held(run_scenario({"script": "text", "driver.sh": asserting(driver)}, env=fakesrv))


def test_without_a_program_it_is_a_visible_skip(run_scenario):
    result = run_scenario({"backend": "", "nginx.conf": PROXY, **PASS})
    assert result.returncode == 0 and result.stdout.startswith("1..0 # SKIP") and "PROBER_FAKESRV" in result.stdout


def test_one_that_cannot_start(run_scenario, fakesrv):
    assert_bailed(run_scenario({"backend": "refuse", **PASS}, env=fakesrv), "exited while starting", "# bad script")
    assert_bailed(run_scenario({}, env={"PROBER_FAKESRV": "/nowhere/fakesrv"}), "cannot run /nowhere/fakesrv")


@pytest.mark.parametrize(
    ("env", "driver", "failure"),
    [
        ("", 'kill -0 "$OWN"', None),
        ("", 'kill "$OWN"; eventually gone "$OWN"', "exited before the scenario ended"),
        ("PROBER_BACKEND_ALLOW_EXIT=0", 'kill "$OWN"; eventually gone "$OWN"', None),
        ("PROBER_BACKEND_ALLOW_EXIT=1", 'echo confused >"$PROBER_PREFIX/backend.err"', "#   confused"),
    ],
    ids=["alive", "dead", "excused", "errors"],
)
def test_the_gate_and_the_teardown_take_over_one_that_env_started(run_scenario, env, driver, failure):
    result = run_scenario({"env": OWN_BACKEND + env, "driver.sh": asserting(driver)})
    assert result.returncode == bool(failure) and "reached the end" in result.stdout, result
    assert (failure or "") in result.stdout
    assert not existing([noted(result, "pid")]) and outcome_of(result)["reaped"] == []
