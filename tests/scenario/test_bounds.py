"""Sweeps, limits and interruptions, judged by the pids that the scenario's own scripts record."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from proberlib.scenario.directory import Scenario
from proberlib.scenario.run import ScenarioRun
from proberlib.settings import Settings
from proberlib.waiting import wait_until
from tests import support
from tests.process.trees import all_end, allocator, existing
from tests.scenario.drivers import PASS, RULE, assert_bailed, assert_held, asserting, outcome_of

HOG = shlex.join(allocator())
WATCHED = ("--max-memory", "128M", "--memory-mechanism", "watchdog")
RECORD_ALL = (
    'echo $$ $PROBER_SERVER_PID $(cat /proc/$PROBER_SERVER_PID/task/*/children) $FROM_ENV >"$PROBER_SCENARIO/all"'
)
STUCK = {"env": "sleep 300 & export FROM_ENV=$!", "driver.sh": f"{RECORD_ALL}; echo started; exec sleep 301"}


def recorded(tmp_path, name="all"):
    return (tmp_path / "case" / name).read_text().split()


def test_each_phase_is_swept_and_what_env_starts_lives_to_the_end(run_scenario, tmp_path):
    case = tmp_path / "case"
    nginx = tmp_path / "nginx"
    nginx.write_text(f"""#!/bin/sh
        case "$*" in *-V) ;; *-t) sleep 303 & echo $! >{case}/config-test;; *) sleep 304 & echo $! >{case}/server;; esac
        exec {support.NGINX} "$@"
    """)
    nginx.chmod(0o755)
    driver = """
        gives 0 gone "$(cat from-requires)"
        gives 0 gone "$(cat config-test)"
        kill -0 "$(cat from-env)" "$(cat server)"
        setsid sleep 305 & echo $! >from-driver
    """
    files = {
        "requires": f"sleep 301 & echo $! >{case}/from-requires",
        "env": f"""
            cd {case}
            sleep 302 & echo $! >from-env
            trap '! kill -0 $(cat from-driver) && kill -0 $(cat from-env) && echo "# env outlived the driver"' EXIT
        """,
        # With no master process, the stray is not taken for a worker.
        "nginx.conf": support.conf(main="master_process off;"),
        "driver.sh": asserting(driver),
    }
    result = run_scenario(files, "--nginx", nginx)
    assert_held(result)
    assert "# env outlived the driver" in result.stdout
    pids = [int(*recorded(tmp_path, n)) for n in ("from-requires", "from-env", "config-test", "server", "from-driver")]
    assert not existing(pids)
    reaped = {process["pid"]: process["command"] for process in outcome_of(result)["reaped"]}
    assert reaped == {pid: f"sleep {seconds}" for seconds, pid in enumerate(pids, 301)}
    for text in result.stderr, (result.output / outcome_of(result)["log"]).read_text():
        assert f"sleep 305 (pid {pids[-1]}, SIGTERM)" in text


@pytest.mark.parametrize("phase", [support.weekly("requires"), support.weekly("env"), "driver.sh"])
def test_a_timeout_in_any_phase(run_scenario, tmp_path, phase):
    result = run_scenario({**PASS, phase: f"echo $$ >{tmp_path}/case/pid; exec sleep 300"}, "--timeout", "2")
    assert_bailed(result, "the time limit ran out")
    assert outcome_of(result)["status"] == "timeout" and result.outcomes["summary"]["timeout"] == 1
    assert not existing(recorded(tmp_path, "pid"))


@pytest.mark.parametrize(
    "files",
    [
        {"driver.sh": f"{RECORD_ALL}; {HOG}; echo ok 1"},
        {
            "driver.sh": f"{RECORD_ALL}; prober_slope_check $AT fds / 0 128 0; echo ok 1",
            "nginx.conf": support.conf("leak malloc size=8m;"),
        },
    ],
    ids=["driver", "nginx"],
)
def test_a_hog_is_stopped_and_named(run_scenario, tmp_path, files):
    result = run_scenario(files, *WATCHED, "--load", support.LEAKY, env={"FROM_ENV": ""})
    assert_bailed(result, "the memory limit was exceeded")
    memory = outcome_of(result)["memory"]
    assert memory["exceeded"] and memory["limit"] == 128 << 20 and memory["peak"] < 512 << 20
    assert result.outcomes["summary"]["out_of_memory"] == 1 and "out of memory: peak" in result.stderr
    assert not existing(recorded(tmp_path))


def test_a_hog_in_nginx_fails_under_the_default_mechanism(run_scenario):
    files = {"driver.sh": "prober_slope_check $AT fds / 0 128 0", "nginx.conf": support.conf("leak large size=8m;")}
    result = run_scenario(files, "--max-memory", "256M", "--load", support.LEAKY)
    assert result.returncode == 1 and outcome_of(result)["memory"]["limit"] == 256 << 20, result


@pytest.mark.weekly
def test_healthy_scenarios_pass_under_a_modest_limit(run):
    result = run("reload-cycle", "conn-delta", "fd-starve", "--max-memory", "128M")
    assert result.returncode == 0, result
    assert [outcome["memory"]["exceeded"] for outcome in result.outcomes["outcomes"]] == [False] * 3


@pytest.mark.parametrize(
    "signum", [signal.SIGINT, support.weekly(signal.SIGTERM), signal.SIGKILL], ids=lambda signum: signum.name
)
def test_an_interrupted_run_sweeps_and_keeps_the_outcomes_so_far(tmp_path, signum):
    folders = [support.write_scenario(tmp_path / "first", PASS), support.write_scenario(tmp_path / "case", STUCK)]
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with subprocess.Popen(
        [support.SCRIPTS / "proberlib", "run", *folders],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(scratch)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        # A test run in the background of a script inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as runner:
        log = tmp_path / "prober.out/logs/case.log"
        started = wait_until(lambda: log.exists() and "started" in log.read_text(), 30)
        runner.send_signal(signum)
        assert started and b"Traceback" not in runner.communicate(timeout=30)[1]

    statuses = [o["status"] for o in json.loads((tmp_path / "prober.out/outcomes.json").read_text())["outcomes"]]
    if signum == signal.SIGKILL:
        assert all_end(recorded(tmp_path), 10) and statuses == ["passed"]
    else:
        assert not existing(recorded(tmp_path)) and statuses == ["passed", "failed"]
        assert runner.returncode == 128 + signum and "interrupted" in log.read_text()
    assert wait_until(lambda: not list(scratch.iterdir()), 10)


@pytest.mark.weekly
def test_a_gigabyte_of_output_does_not_grow_our_memory(tmp_path):
    flood = """
        set +o pipefail
        yes "# $(printf %999s)" | head -c 512M; head -c 512M /dev/zero; echo
        yes 'ok 1 # SKIP one of very many' | head -n 500000
        echo 'not ok 2'
    """
    folder = support.write_scenario(tmp_path / "case", {"driver.sh": flood})
    # What wait4 reports includes the size of the process that forked the runner, so a small one does that.
    measure = (
        "import os, sys; runner = os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]);"
        "print(os.wait4(runner, 0)[2].ru_maxrss, file=sys.stderr)"
    )
    argv = [sys.executable, "-c", measure, support.SCRIPTS / "proberlib", "run", folder]
    done = subprocess.run(argv, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=True)
    log = tmp_path / "prober.out/logs/case.log"
    size = log.stat().st_size
    log.unlink()
    assert size > 1 << 30 and "failed" in done.stderr and "`not ok 2`" in done.stderr
    assert int(done.stderr.split()[-1]) < 100 << 10


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ({"a.rule": RULE, "env": "prober_make_prefix"}, "passed"),
        ({"requires": "exit 1"}, "skipped"),
        ({"env": "prober_make_prefix; false"}, "failed"),
        ({"nginx.conf": support.conf("bogus;"), **PASS}, "failed"),
        ({"driver.sh": "#!/nowhere/bash\n"}, "failed"),
        ({"driver.sh": "while prober_stop; do prober_boot; prober_probe_body $AT; done"}, "timeout"),
    ],
    ids=["pass", "skip", "env-fails", "bad-conf", "cannot-start", "timeout-while-booting"],
)
def test_nothing_of_a_scenario_is_left_in_the_runner(tmp_path, monkeypatch, files, status):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    settings = Settings.from_environment(timeout=1 if status == "timeout" else None)
    scenario = Scenario(support.write_scenario(tmp_path / "case", files), "case")

    def held():
        return {*threading.enumerate(), *os.listdir("/proc/self/fd"), *psutil.Process().children(), *scratch.iterdir()}

    before = held()
    result = ScenarioRun(scenario, settings, echo=False).execute(tmp_path / "out")
    result.log.close()
    assert result.outcome.status == status, Path(result.log.name).read_text()
    assert held() <= before
