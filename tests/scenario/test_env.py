"""`env` is a bash program whose state reaches the server and the driver."""

import os
import re

import pytest

from proberlib.server.ports import lease_ports
from tests import support
from tests.scenario.drivers import PASS, assert_bailed, assert_held, asserting, both_sources, noted, outcome_of


def test_its_state_reaches_the_server_and_the_driver(run_scenario):
    env = """
        export EXPORTED=$'two\\nlines = one value'
        KEPT_BACK=1
        PROBER_PROBE_ZONE='limit_conn_zone $binary_remote_addr zone=from_env:64k;'
        greet() { echo "hello $1"; }
        export -f greet
        ulimit -n 77
        umask 027
        cd "$SCENARIO"
    """
    driver = r"""
        is "$EXPORTED" $'two\nlines = one value'
        is "${KEPT_BACK-unset} $(greet you) $(ulimit -n) $(umask)" "unset hello you 77 0027"
        is "$PWD" "$PROBER_SCENARIO"
        like "$(cat "/proc/$PROBER_SERVER_PID/limits")" 'open files +77 +77'
        is "$(stat -c %a "$PROBER_PREFIX/logs/nginx.pid")" 640
        like "$(prober_probe_body $AT)" '"name":"from_env"'
    """
    conf = support.conf(http="@PROBE_ZONE@", events="worker_connections 32;")
    assert_held(run_scenario({"env": env, "nginx.conf": conf, "driver.sh": asserting(driver)}))


def test_what_it_can_read(run_scenario, tmp_path):
    env = """
        [[ $- == *e* && $- == *u* && -o pipefail && -x ./prober && -z ${PROBER_SCENARIO-} ]]
        [[ $PROBER_SERVER_BIN == "$PROBER_RESOLVED_BUILD/objs/nginx" && -d $PROBER_RESOLVED_ROOT ]]
        echo "# seen=$SCENARIO $PROBER_FLAVOR $PROBER_VERSION $PROBER_RESOLVED_PORT $PROBER_MODULE_PATH $PROBER_LOAD"
    """
    result = run_scenario({"env": env, **PASS}, env=support.LEAKY_PROBE)
    leaky = re.escape(str(support.LEAKY))
    assert re.fullmatch(rf"{tmp_path}/case nginx [\d.]+ \d+ {leaky} load_module \"?{leaky}\"?;", noted(result, "seen"))


def test_it_can_make_the_prefix_name_a_template_and_move_the_port(run_scenario):
    with lease_ports() as port:
        env = f"""
            prober_make_prefix
            first=$PROBER_PREFIX
            prober_make_prefix
            [[ $PROBER_PREFIX == "$first" && $PROBER_PREFIX_OWNED == 1 && -d $first/logs && -d $first/conf ]]
            echo fixture >"$PROBER_PREFIX/page"
            sed 's|@ROOT@|@PREFIX@|' "$SCENARIO/nginx.conf.in" >rendered.conf
            PROBER_CONF=./rendered.conf
            PROBER_PORT={port}
        """
        driver = f'is "$PROBER_RESOLVED_PORT $(get /page)" "{port} fixture"; echo "# prefix=$PROBER_PREFIX"'
        files = {"nginx.conf": None, "nginx.conf.in": support.conf("root @ROOT@;")}
        result = run_scenario({**files, "env": env, "driver.sh": asserting(driver)})
    assert_held(result)
    assert not os.path.exists(noted(result, "prefix"))


@both_sources
def test_the_probe_that_it_names_is_used_if_its_module_is_there(run_scenario, source):
    driver = f"is $(get /__probe | grep -c cycle_used) {int(bool(source))}; field cycle_used"
    files = {"env": "PROBER_PROBE='leaky_probe;'", "driver.sh": asserting(driver)}
    other_module = ("--load", "ngx_http_echo_module.so")
    assert_held(run_scenario(files, *other_module, env={**source, "PROBER_PROBE": ""}))


def test_its_exit_trap_runs_at_the_end(run_scenario):
    result = run_scenario({"env": "trap 'echo \"# trap\"' EXIT", **PASS})
    assert (result.returncode, result.stdout) == (0, "1..1\nok 1\n# trap\n")


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ("echo 'Bail out! no redis'; exit 1", "Bail out! no redis"),
        ("false", "env ended with status 1"),
        support.weekly("echo $UNSET", "env ended with status 1"),
        ("exit 0", "env ended with status 0"),
        support.weekly("PROBER_TIMEOUT_SCALE=1001", "PROBER_TIMEOUT_SCALE"),
        ("PROBER_PORT=http", "PROBER_PORT must be a port"),
        ("PROBER_ALLOW_LOG='('", "PROBER_ALLOW_LOG"),
    ],
)
def test_it_can_end_the_run(run_scenario, env, said):
    result = run_scenario({"env": f'prober_make_prefix; echo "# prefix=$PROBER_PREFIX"; {env}', **PASS})
    assert_bailed(result, said)
    assert result.stdout.count("Bail out!") == 1 and "ok 1" not in result.stdout
    assert not os.path.exists(noted(result, "prefix"))


def test_it_can_skip(run_scenario):
    outcome = outcome_of(run_scenario({"env": "echo '1..0 # SKIP no redis'; exit 0", **PASS}))
    assert (outcome["status"], outcome["reason"]) == ("skipped", "no redis")


@pytest.mark.weekly
@pytest.mark.parametrize(("source", "real_monotonic"), [({}, 1), (support.LEAKY_PROBE, 1), ({}, 0)])
def test_a_wall_clock_that_steps_back(run_scenario, source, real_monotonic):
    env = f"""
        prober_make_prefix
        echo +0 >"$PROBER_PREFIX/clock"
        export LD_PRELOAD="{support.LIBRARIES}/faketime/libfaketime.so.1" FAKETIME_NO_CACHE=1
        export FAKETIME_TIMESTAMP_FILE=$PROBER_PREFIX/clock FAKETIME_DONT_FAKE_MONOTONIC={real_monotonic}
    """
    driver = """
        now() { get /now | cut -d. -f1; }
        before=$(now)
        step_back() { echo -3600 >next; mv next "$PROBER_PREFIX/clock"; }
        # These waits can only time out, and the step comes in their middle.
        (sleep 0.3; step_back) &
        gives 1 command prober_drain_wait "$PROBER_SERVER_PID" 5 600 &
        gives 1 prober_drain_wait "$PROBER_SERVER_PID" 5 600
        wait
        gives 0 test $((before - $(now))) -gt 3500 -a $((before - $(date +%s))) -gt 3500
        prober_signal_wait HUP "$PROBER_SERVER_PID" $AT 5000
        prober_drain_wait "$PROBER_SERVER_PID" 1 5000
        prober_slope_check $AT cycle_used / 2 5 0
        printf '%s\\n' 'name paced' 'send GET / HTTP/1.0\\r\\n' 'pause 20' 'send \\r\\n' 'expect status=200' >paced.rule
        ./prober -p "$PROBER_RESOLVED_PORT" paced.rule
    """
    passed_on = " ".join(f"env FAKETIME_{name};" for name in ("NO_CACHE", "TIMESTAMP_FILE", "DONT_FAKE_MONOTONIC"))
    conf = support.conf(main=passed_on, server="location = /now { return 200 $msec; }")
    files = {"env": env, "nginx.conf": conf, "driver.sh": asserting(driver)}
    assert_held(run_scenario(files, "--timeout", "30", env=source))
