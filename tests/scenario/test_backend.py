"""The fake upstream of a `backend` file, and one that `env` starts itself."""

import pytest

from proberlib.server.ports import is_taken
from tests import support
from tests.process.trees import existing
from tests.scenario.drivers import PASS, assert_bailed, assert_held, asserting, noted, outcome_of

PROXY = support.conf("proxy_pass http://127.0.0.1:@BACKEND_PORT@;")
OWN_BACKEND = 'sleep 300 & PROBER_BACKEND_PID=$!; export OWN=$!; echo "# pid=$!"\n'


def test_nginx_reaches_it_and_it_sees_one_connection_of_ours(run_scenario):
    driver = """
        is "$(get /)" scripted
        is "$PROBER_BACKEND_JOURNAL" "$PROBER_PREFIX/backend.jsonl"
        is "$PROBER_BACKEND_PORT" "$(cat "$PROBER_PREFIX/backend.port")"
        is "$(grep -c '"ev":"accept"' "$PROBER_BACKEND_JOURNAL")" 2
        gives 0 ./fakesrv -h
        echo "# port=$PROBER_BACKEND_PORT"
        echo >"$PROBER_PREFIX/backend.err"
        trap prober_cleanup EXIT
    """
    result = run_scenario(
        {"backend": "proto http\r\nseed / scripted\r\n", "nginx.conf": PROXY, "driver.sh": asserting(driver)}
    )
    assert_held(result)
    assert not is_taken(int(noted(result, "port"))) and outcome_of(result)["reaped"] == []


@pytest.mark.weekly
def test_a_driver_can_start_and_stop_one(run_scenario):
    driver = """
        prober_backend_start absent
        is "$PROBER_BACKEND_PORT" ""
        prober_backend_start "$PROBER_SCENARIO/script"
        prober_wait_listen 127.0.0.1 "$PROBER_BACKEND_PORT" 0
        prober_backend_scrape
        prober_backend_stop
        gives 1 prober_wait_listen 127.0.0.1 "$PROBER_BACKEND_PORT" 0
    """
    assert_held(run_scenario({"script": "proto redis", "driver.sh": asserting(driver)}))


@pytest.mark.weekly
def test_a_script_of_the_shell_harness_with_a_driver_that_follows_the_journal(run_scenario):
    script = "proto memcached\nseed /slow value\nfault on=get:1 action=drip bytes=4 ms=20\nfault on=get:2 action=rst"
    conf = support.conf("set $memcached_key $uri; memcached_pass 127.0.0.1:@BACKEND_PORT@;")
    driver = """
        get /slow >reply &
        eventually grep -q '"ev":"send"' "$PROBER_BACKEND_JOURNAL"
        prober_signal_wait HUP "$PROBER_SERVER_PID" $AT 20000
        wait $!
        is "$(cat reply)" value
        get /slow
        gives 0 grep -q 'reset by peer' "$PROBER_PREFIX/logs/error.log"
        is "$(grep -c '"cmd":"get","args":\\["/slow"]' "$PROBER_BACKEND_JOURNAL")" 2
    """
    assert_held(run_scenario({"backend": script, "nginx.conf": conf, "driver.sh": asserting(driver)}))


@pytest.mark.weekly
def test_another_program_can_take_its_place(run_scenario, tmp_path):
    (tmp_path / "other").write_text(f'#!/bin/sh\necho "$1" >>{tmp_path}/calls\nexec prober_fakesrv "$@"\n')
    (tmp_path / "other").chmod(0o755)
    files = {"backend": "proto echo", "driver.sh": asserting("./fakesrv -h >/dev/null")}
    assert_held(run_scenario(files, env={"PROBER_FAKESRV": "./other"}))
    assert (tmp_path / "calls").read_text().split() == ["-script", "-h"]


def test_one_that_cannot_start(run_scenario):
    assert_bailed(run_scenario({"backend": "refuse", **PASS}), "exited while starting", "backend:1: unknown directive")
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
