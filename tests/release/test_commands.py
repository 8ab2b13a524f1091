"""The release's commands keep their flags, their exit codes and their functions in lib.sh."""

import os
import shlex

import pytest

from tests import support, warm
from tests.release import observe

SURFACE = observe.recorded("surface.json")
QUICK = " ".join(observe.QUICK_HUNT)
PASSES = "echo 1..1; echo ok 1"
GET = r"send GET / HTTP/1.0\r\n\r\n"


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_a_command_keeps_its_flags(command):
    assert set(SURFACE["flags"][command]) - set(observe.flags(command)) == set()


def test_lib_sh_keeps_its_functions(tmp_path):
    assert set(SURFACE["lib.sh"]) - set(observe.shell_functions(tmp_path)) == set()


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("proberlib", 2),
        ("proberlib run passes --jobs 2 --lane pr --flavor nginx --nginx-version 1.22.1 --no-tunables --timeout 1m", 0),
        ("proberlib run skips", 0),
        ("proberlib run skips --no-skips", 1),
        ("proberlib run passes skips --no-skips --allow-skip skips", 0),
        ("proberlib run skips --shard 1/1", 1),
        ("proberlib run fails", 1),
        ("proberlib run missing", 2),
        (
            f"proberlib hunt passes/nginx.conf --path /a --request get.http --op post,keepalive,abort {QUICK}"
            " --max-seconds 60 --ignore shm_bytes --show-contents --html a.html",
            0,
        ),
        (f"proberlib hunt --location 'return 404;' --op get --expect-status 404 {QUICK}", 0),
        (f"proberlib hunt --load {support.LEAKY} --http 'leak_on_reload file;' --op reload {QUICK}", 1),
        (f"proberlib hunt --location 'return 404;' --op get {QUICK}", 2),
        ("proberlib hunt", 2),
        (f"proberlib snapshot {os.getpid()}", 2),
        (f"proberlib watch {os.getpid()} --for 1", 2),
        ("proberlib doctor --nginx /no/nginx", 1),
        ("proberlib bound -- sh -c 'exit 7'", 7),
        ("proberlib bound --timeout 0.1 -- sleep 60", 124),
        ("proberlib bound --max-memory lots -- true", 125),
        ("proberlib bound -- ./get.http", 126),
        ("proberlib bound -- ./missing", 127),
        ("proberlib bound -- sh -c 'kill -TERM $$'", 143),
        ("prober missing.rule", 2),
        ("prober_fakesrv -script get.http", 2),
        *((f"prober_{name}", 64) for name in ("slope_check", "signal_wait", "drain_wait", "fd_starve")),
    ],
    ids=lambda value: str(value).replace(str(support.LEAKY), "leaky").replace(str(os.getpid()), "PID")[:60],
)
def test_exit_codes(tmp_path, line, status):
    for name, script in {"passes": PASSES, "fails": "exit 3", "skips": "echo '1..0 # SKIP no'"}.items():
        support.write_scenario(tmp_path / name, {"driver.sh": script})
    (tmp_path / "get.http").write_text("GET /b HTTP/1.1\nHost: a\n\n")
    program, *arguments = shlex.split(line)
    if program == "proberlib":
        done = warm.proberlib(*arguments, cwd=tmp_path)
    else:
        done = support.command(program, *arguments, cwd=tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stdout + done.stderr


def test_the_helpers_and_lib_sh_keep_their_arguments_and_statuses(run_scenario):
    calls = [
        (0, "prober_wait_listen $AT 1000"),
        (0, "prober_stimulus_get $AT /"),
        (0, 'prober_served_by "$(prober_probe_body $AT)" "$(prober_probe_pid $AT)"'),
        (0, """test "$(prober_probe_field '{"a":4}' a)" = 4"""),
        (1, """prober_probe_field '{"a":-1}' a"""),
        (0, """test "$(prober_probe_normalize '{"pid":4}')" = '{"pid":MASKED}'"""),
        (0, """test "$(prober_strace_family_sum "$(prober_strace_counts "$PROBER_SCENARIO/calls")" read+a)" = 7"""),
        (0, "prober_slope_check $AT fds / 1 2 0"),
        (1, "prober_slope_check $AT fds / 1 2 -1"),
        (0, "prober_fd_starve $AT -- true"),
        (0, "prober_signal_wait HUP $PROBER_SERVER_PID $AT 10000"),
        (0, "prober_drain_wait $PROBER_SERVER_PID 1 10000"),
        (1, "prober_drain_wait $PROBER_SERVER_PID 2 50"),
        (0, "prober_config_wait $AT 1 2 10000"),
        (0, './prober -H 127.0.0.1 -p $PROBER_RESOLVED_PORT -u /__probe -t 5000 -v "$PROBER_SCENARIO/200.rule"'),
        (1, '"$PROBER_CLIENT" -p $PROBER_RESOLVED_PORT -e "$PROBER_ERROR_LOG" "$PROBER_SCENARIO/404.rule"'),
        (0, "prober_scrape_log && prober_scrape_valgrind && prober_backend_scrape && prober_backend_stop"),
        (0, 'prober_stop && prober_make_prefix && prober_render_conf "$PROBER_SCENARIO/nginx.conf"'),
        (0, "prober_check_conf && prober_boot && prober_wait_listen $AT 1000 && prober_cleanup"),
    ]
    driver = "".join(f's=0; {{ {call}; }} >&2 || s=$?; echo "# status $s"\n' for _, call in calls)
    done = run_scenario(
        {
            "driver.sh": driver + PASSES,
            "nginx.conf": support.conf(main="worker_rlimit_nofile 32;", events="accept_mutex_delay 50ms;"),
            "env": "PROBER_ALLOW_LOG='Too many open files'",
            "calls": " 10.00 0.000010 1 7 read\n",
            **{f"{status}.rule": f"name a\n{GET}\nexpect status={status}\n" for status in (200, 404)},
        }
    )
    statuses = [int(line.split()[2]) for line in done.stdout.splitlines() if line.startswith("# status ")]
    assert (done.returncode, statuses) == (0, [status for status, _ in calls]), done


def test_the_shell_harness_command_lines(tmp_path):
    failing = support.write_scenario(tmp_path / "t" / "fails", {"driver.sh": "exit 3"})
    assert support.command(support.ROOT / "bin" / "run-scenario.sh", failing, "nginx", cwd=tmp_path).returncode == 3
    env = {"PROBER_SCENARIOS": "t/*/", "PROBER_SCENARIO_JOBS": "1"}
    suite = support.command(support.ROOT / "bin" / "test-scenarios.sh", cwd=tmp_path, env=env)
    assert (suite.returncode, "\nnot ok 1" in suite.stdout) == (1, True), suite.stdout + suite.stderr
    for name in ("valgrind-scenarios.sh", "prober", "prober_slope_check", "prober_signal_wait", "prober_drain_wait"):
        assert os.access(support.ROOT / "bin" / name, os.X_OK)
