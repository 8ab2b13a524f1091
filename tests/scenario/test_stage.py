"""Booting, replacing and stopping a scenario's server, and the gates before and after it."""

import re
import socket

import pytest

from tests import support
from tests.process.trees import existing
from tests.scenario.drivers import (
    DAEMON_CONF,
    PASS,
    RULE,
    assert_bailed,
    assert_held,
    asserting,
    both_sources,
    noted,
    outcome_of,
    probe_module_weekly,
)

DAEMON = "PROBER_DAEMON_MODE=on"


@pytest.mark.parametrize(
    ("conf", "env", "said"),
    [
        (support.conf(workers=2), "PROBER_ALLOW_MULTIWORKER=yes", "worker_processes is 2"),
        (support.conf(main="\tworker_processes\tauto ;"), "", "worker_processes is auto"),
        (support.conf().replace("daemon", "# daemon"), "PROBER_DAEMON_MODE=1", "needs `daemon off;`"),
        (support.conf(), DAEMON, "needs `daemon on;`"),
        (DAEMON_CONF.replace("nginx.pid", "other.pid"), DAEMON, "needs `pid @PREFIX@/nginx.pid;`"),
    ],
    ids=["two-workers", "last-counts", "no-daemon-off", "no-daemon-on", "other-pid-file"],
)
def test_conf_gates(run_scenario, conf, env, said):
    assert_bailed(run_scenario({"nginx.conf": conf, "env": env, **PASS}), said)


def test_several_workers_can_be_allowed(run_scenario):
    driver = asserting('prober_drain_wait "$PROBER_SERVER_PID" 3 0')
    files = {"nginx.conf": support.conf(workers=3), "env": "PROBER_ALLOW_MULTIWORKER=1", "driver.sh": driver}
    assert_held(run_scenario(files))


def test_a_conf_with_no_load_placeholder_takes_a_module(run_scenario):
    conf = support.conf("echo hello;").removeprefix("@LOAD@\n")
    files = {"nginx.conf": conf, "driver.sh": asserting("is $(get /) hello")}
    assert_held(run_scenario(files, "--load", "ngx_http_echo_module.so"))


def test_a_probe_location_may_set_its_own_type(run_scenario):
    conf = support.conf().replace("@PROBE@", "default_type application/json; @PROBE@")
    assert run_scenario({"nginx.conf": conf, "a.rule": RULE}).returncode == 0


@pytest.mark.parametrize(
    ("conf", "message", "line"),
    [
        (support.conf("bogus on;"), 'unknown directive "bogus"', 12),
        support.weekly(support.conf() + "\nbogus on;\n", 'unknown directive "bogus"', 17),
        support.weekly(support.conf().removesuffix("}\n") + "index a.html\n}\n", 'unexpected "}"', 16),
        support.weekly(support.conf().removesuffix("}\n"), 'unexpected end of file, expecting "}"', 15),
    ],
    ids=["in-http", "after-http", "no-semicolon", "no-brace"],
)
def test_a_broken_conf_shows_the_message_of_nginx(run_scenario, conf, message, line):
    result = run_scenario({"nginx.conf": conf, **PASS})
    assert_bailed(result, "nginx rejected the conf")
    assert re.search(rf"^# .*{message} in .*nginx\.conf:{line}$", result.stdout, re.MULTILINE), result
    assert (result.output / "failed/case/conf/nginx.conf").is_file()


def test_a_worker_that_cannot_start_is_a_failed_boot(run_scenario):
    result = run_scenario({"nginx.conf": support.conf(main="working_directory /nowhere;"), **PASS})
    assert_bailed(result, "workers cannot start", 'chdir("/nowhere") failed')


def test_another_program_on_the_port_is_not_taken_for_the_server(run_scenario):
    # With reuseport on both sides, nginx itself would start without complaint.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        port = str(other.getsockname()[1])
        result = run_scenario({"nginx.conf": support.conf(listen="reuseport"), **PASS}, env={"PROBER_PORT": port})
        assert_bailed(result, f"port {port} is in use")
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


@pytest.mark.parametrize(
    ("line", "file", "status", "said"),
    [
        ("[error] planted", "error.log", 0, ""),
        ("[crit] excused 7", "error.log", 0, "[crit] excused 7"),
        ("[crit] excused x", "error.log", 1, "[crit] excused x"),
        ("excused 1.c:1:2: runtime error: overflow", "server.err", 1, "runtime error: overflow"),
        ("definitely lost: 8 bytes", "valgrind.1", 1, "definitely lost: 8"),
    ],
)
def test_gates_follow_the_tap_and_add_no_test_line(run_scenario, line, file, status, said):
    driver = f'echo "{line}" >>"$PROBER_PREFIX/logs/{file}"; echo ok 1; printf 1..1'
    result = run_scenario({"driver.sh": driver, "env": "PROBER_ALLOW_LOG='other|excused [[:digit:]]+'"})
    tap, comments = result.stdout.splitlines()[:2], result.stdout.splitlines()[2:]
    assert (result.returncode, tap) == (status, ["ok 1", "1..1"]) and said in "".join(comments), result
    assert [comment[:9] for comment in comments if not comment.startswith("# ")] == ["Bail out!"] * status
    assert "start worker process" in (result.output / "logs/case.error.log").read_text()


def test_a_gate_fails_even_a_skip(run_scenario):
    result = run_scenario({"driver.sh": 'echo "1..0 # SKIP"; rm "$PROBER_PREFIX/logs/error.log"'})
    assert (result.returncode, outcome_of(result)["reason"]) == (1, "the error log is missing")


def test_a_wrapper_goes_before_the_server_but_not_its_conf_test(run_scenario, tmp_path):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\necho "$1 $2" >>{tmp_path}/calls\nshift 2\nexec "$@"\n')
    wrapper.chmod(0o755)
    assert run_scenario({"env": f"PROBER_VALGRIND='{wrapper}  --quiet'", **PASS}).returncode == 0
    assert re.fullmatch(r"--quiet --log-file=/.*/logs/valgrind\.%p\n", (tmp_path / "calls").read_text())


@probe_module_weekly
def test_a_driver_can_replace_the_server(run_scenario, source):
    driver = r"""
        first=$PROBER_SERVER_PID conf=$PROBER_PREFIX/conf/nginx.conf log=$PROBER_PREFIX/logs/error.log
        prober_stop
        gives 0 gone "$first"
        prober_stop
        : >"$log"

        sed -i 's/worker_processes 1/worker_processes 2/' "$conf"
        like "$(gives 1 eval '(prober_check_conf; echo not reached)')" '^Bail out! worker_processes is 2.* for that$'
        echo 'bogus;' >>"$conf"
        like "$(gives 1 eval '(prober_boot)')" '^Bail out! .*unknown directive "bogus"'

        # A whole new conf, filled in by the driver's own hand.
        sed "s|@LOAD@|$PROBER_LOAD|; s|@PORT@|$PROBER_RESOLVED_PORT|; s|@PROBE@|$PROBER_PROBE|" \
            "$PROBER_SCENARIO/next" >"$conf"
        : >"$log"
        prober_check_conf
        prober_boot
        trap prober_stop EXIT
        is "$(get /) $(field ppid)" "next $PROBER_SERVER_PID"
        prober_signal_wait HUP "$PROBER_SERVER_PID" $AT 5000
        prober_drain_wait "$PROBER_SERVER_PID" 1 5000

        prober_stop
        prober_render_conf "$PROBER_SCENARIO/nginx.conf"
        prober_boot
        is "$(get /)" ok
        prober_slope_check $AT cycle_used / 1 3 0
        prober_scrape_log && prober_scrape_valgrind && prober_backend_scrape
        cp "$log" clean; echo '[alert] planted' >>"$log"
        like "$(gives 1 prober_scrape_log)" '^# .*planted'
        cat clean >"$log"
        echo "# master=$PROBER_SERVER_PID"
    """
    result = run_scenario({"driver.sh": asserting(driver), "next": support.conf("return 200 next;")}, env=source)
    assert_held(result)
    assert not existing([noted(result, "master")])


@pytest.mark.weekly
def test_a_driver_can_start_nginx_by_its_own_hand(run_scenario):
    driver = """
        kill "$PROBER_SERVER_PID"
        eventually gone "$PROBER_SERVER_PID"
        "$PROBER_SERVER_BIN" -p "$PROBER_PREFIX" -c conf/nginx.conf &
        PROBER_SERVER_PID=$!
        prober_wait_listen $AT 5000
        is "$(field ppid)" "$PROBER_SERVER_PID"
        prober_slope_check $AT cycle_used / 1 3 0
        gives 3 eval '(set +e; (exit 3); prober_cleanup)'
        wait "$PROBER_SERVER_PID"
    """
    assert_held(run_scenario({"driver.sh": asserting(driver)}))


@pytest.mark.weekly
@both_sources
@pytest.mark.parametrize("retire", [True, False], ids=["old-retired", "both-left"])
def test_a_binary_upgrade(run_scenario, source, retire):
    upgrade = r"""
        old=$PROBER_SERVER_PID pid_file=$PROBER_PREFIX/nginx.pid
        is "$(cat "$pid_file") $(field ppid)" "$old $old"
        kill -USR2 "$old"
        eventually test -s "$pid_file.oldbin" -a -s "$pid_file"
        new=$(cat "$pid_file")
        eventually grep -q . "/proc/$new/task/$new/children"
        like "$(field ppid) $(field cycle_used)" "^($old|$new) [0-9]+$"
        echo "# pids=$old $new $(cat /proc/{$old,$new}/task/*/children)"
    """
    handover = r"""
        kill -WINCH "$old"
        prober_drain_wait "$old" 1 5000
        is "$(field ppid)" "$new"
        kill -QUIT "$old"
        eventually gone "$old"
        was=$(field config_generation)
        prober_signal_wait HUP "$new" $AT 5000
        prober_drain_wait "$new" 1 5000
        is "$(field config_generation)" $((was + 1))
        prober_slope_check $AT heap_chunks / 5 5 0
        ./prober -p "$PROBER_RESOLVED_PORT" "$PROBER_SCENARIO/a.rule"
    """
    files = {"nginx.conf": DAEMON_CONF, "env": DAEMON, "a.rule": RULE}
    result = run_scenario({**files, "driver.sh": asserting(upgrade + handover * retire)}, env=source)
    assert_held(result)
    assert not existing(noted(result, "pids").split())
    assert outcome_of(result)["reaped"] == []


@pytest.mark.weekly
@both_sources
def test_the_workers_of_both_masters_are_read_during_an_upgrade(run_scenario, source):
    driver = r"""
        old=$PROBER_SERVER_PID pid_file=$PROBER_PREFIX/nginx.pid
        kill -USR2 "$old"
        eventually test -s "$pid_file.oldbin" -a -s "$pid_file"
        new=$(cat "$pid_file")
        prober_drain_wait "$new" 1 5000
        # Stopped only while the requests go out, so that the old worker takes them all.
        worker=$(cat "/proc/$new/task/$new/children")
        cat >judge.py <<END
import os, signal, proberlib
server = proberlib.Server.current()
with proberlib.no_growth(server, "fds"):
    os.kill($worker, signal.SIGSTOP)
    [server.get() for _ in range(5)]
    os.kill($worker, signal.SIGCONT)
END
        gives 1 "$PROBER_PYTHON" judge.py
    """
    conf = DAEMON_CONF.replace(support.OK, "leak file;")
    files = {"nginx.conf": conf, "env": DAEMON, "driver.sh": asserting(driver)}
    result = run_scenario(files, *([] if source else ["--load", support.LEAKY]), env=source)
    assert_held(result)
    assert "5 descriptors: /dev/null" in result.stderr, result


def test_a_stale_pid_file_is_not_believed(run_scenario, serve):
    stranger = serve()
    env = f'{DAEMON}; prober_make_prefix; echo {stranger.pid} | tee "$PROBER_PREFIX"/nginx.pid{{,.oldbin}} >/dev/null'
    driver = asserting(f'gives 1 test "$PROBER_SERVER_PID" = {stranger.pid}; prober_stop')
    assert_held(run_scenario({"nginx.conf": DAEMON_CONF, "env": env, "driver.sh": driver}))
    assert stranger.get().status == 200


@probe_module_weekly
def test_tls(run_scenario, tls, source):
    files = {"nginx.conf": support.conf(**tls), "a.rule": RULE}
    result = run_scenario({**files, "env": "PROBER_TLS=0"}, env=source)
    assert (result.returncode, result.stdout) == (0, "1..1\nok 1 - a request\n"), result
    assert run_scenario({**files, "env": ""}, env=source).returncode == 1
