"""Batches as a user runs them: order, parallel runs, shards, lanes, skips and reruns."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from proberlib.waiting import wait_until
from tests import support

PASS = {"driver.sh": "echo 1..1; prober_probe_pid $AT >/dev/null; echo ok 1"}
FAIL = {"driver.sh": "echo 1..1; echo not ok 1; exit 1"}
SKIP = {**PASS, "requires": "#!/bin/sh\necho no redis here\nexit 1\n"}
HALF = {"driver.sh": "echo 1..2; echo ok 1; echo 'ok 2 - heap # SKIP no glibc'"}


@pytest.fixture
def batch(tmp_path):
    def write(**scenarios):
        for name, files in scenarios.items():
            support.write_scenario(tmp_path / "batch" / name, files)
        return tmp_path / "batch"

    return write


def verdicts(done):
    return re.findall(r"^(?:not )?ok .*", done.stdout, re.MULTILINE)


def names(done):
    return [outcome["name"] for outcome in done.outcomes["outcomes"]]


def until(condition):
    return f"for _ in $(seq 1500); do {condition} && break; sleep 0.02; done; {condition}"


def test_results_keep_their_order_when_the_first_ends_last(batch, run, tmp_path):
    waits = {"driver.sh": until(f"grep -q '\"b\"' {tmp_path}/prober.out/outcomes.json") + "; echo 1..1; echo ok 1"}
    done = run(batch(a=waits, b=FAIL, c=SKIP, d=HALF), "--jobs", "2")
    assert done.stdout.startswith("1..4\n    1..1\n    ok 1\n"), done
    assert verdicts(done) == ["ok 1 - a", "not ok 2 - b", "ok 3 - c # SKIP no redis here", "ok 4 - d"]
    assert done.stdout.endswith("# 2 passed, 1 failed, 1 skipped; checks skipped: 1 in d\n")
    assert (done.returncode, names(done), done.stderr) == (1, list("abcd"), "")


@pytest.mark.weekly
def test_two_runs_at_once_share_no_port_up_to_forty_above(batch, tmp_path):
    ports = tmp_path / "ports"
    files = {
        "nginx.conf": support.conf(server="include @PREFIX@/more;"),
        "env": 'prober_make_prefix\necho "listen 127.0.0.1:$((PROBER_RESOLVED_PORT + 40));" >"$PROBER_PREFIX/more"',
        # All four servers are up at one moment.
        "driver.sh": f"echo $PROBER_RESOLVED_PORT >>{ports}\n{until(f'[[ $(wc -l <{ports}) == 4 ]]')}\n"
        "prober_wait_listen 127.0.0.1 $((PROBER_RESOLVED_PORT + 40)) 5000; echo 1..1; echo ok 1",
    }
    folder = batch(a=files, b=files)
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: support.command("proberlib", "run", folder, "-j2", cwd=tmp_path), range(2)))
    assert [verdicts(done) for done in runs] == [["ok 1 - a", "ok 2 - b"]] * 2, runs
    used = sorted(map(int, ports.read_text().split()))
    assert min(high - low for low, high in pairwise(used)) > 40


def test_shards_run_each_scenario_of_the_lane_once(batch, run):
    folder = batch(a=SKIP, b={**SKIP, "weekly": ""}, c=SKIP, d=SKIP, e=SKIP)
    assert [names(run(folder, "--lane", "pr", "--shard", f"{n}/3")) for n in (1, 2, 3)] == [["a", "e"], ["c"], ["d"]]
    assert names(run(folder, "--lane", "weekly")) == names(run(folder)) == list("abcde")


def test_the_bundled_soak_is_weekly(run):
    done = run("soak-delta", "conn-delta", "--lane", "pr")
    assert (done.returncode, names(done)) == (0, ["conn-delta"]), done


@pytest.mark.parametrize(
    ("flags", "why"), [((), "every scenario was skipped"), (("--shard", "2/2"), "no scenario was selected")]
)
def test_a_batch_in_which_nothing_ran_fails(batch, run, tmp_path, flags, why):
    done = run(batch(a=SKIP), "--junit", "r.xml", *flags)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, f"Bail out! nothing ran: {why}")
    assert why in ElementTree.parse(tmp_path / "r.xml").find(".//failure").get("message")


def test_no_skips_fails_on_a_skipped_scenario_or_check(batch, run):
    done = run(batch(a=PASS, b=SKIP, c=HALF), "--no-skips")
    assert done.returncode == 1
    assert verdicts(done)[1:] == [
        "not ok 2 - b (skipped but not allowlisted: no redis here)",
        "not ok 3 - c (skipped but not allowlisted: no glibc)",
    ]


def test_allowed_skips_pass_and_a_stale_allowance_is_noted(batch, run):
    done = run(batch(a=PASS, b=SKIP, c=HALF), "--no-skips", "--allow-skip", "a,b", "--allow-skip", "c")
    assert (done.returncode, done.stderr) == (0, "# a is allowed to skip, but did not\n"), done


def test_the_skip_policy_can_stand_in_setup_cfg(batch, run, tmp_path):
    (tmp_path / "setup.cfg").write_text("[proberlib]\nno_skips = yes\nallow_skip = b, z\n")
    assert run(batch(b=SKIP, c=SKIP)).red == [2]


def test_a_lone_scenario_may_skip_unless_that_is_forbidden(run_scenario):
    assert [run_scenario(SKIP, *flags).returncode for flags in ((), ("--no-skips",))] == [0, 1]


def test_a_failure_keeps_its_files_and_prints_a_command_that_reruns_it(batch, run, tmp_path):
    tells = 'echo "# saw $(curl_body) $PROBER_FLAG"; exit 1'
    body = "exec 3<>/dev/tcp/${AT/ //}; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; tail -n1 <&3"
    files = {"driver.sh": tells.replace("curl_body", body), "nginx.conf": support.conf("@PROBER_LOCATION@")}
    folder = batch(**{"a": PASS, "it's\n$(odd)": {**files, "weekly": ""}})
    flags = ("--location", 'return 200\n"it\'s me";', "--lane", "weekly", "--output", "out put")
    env = {"PROBER_FLAG": "a b", "PROBER_SHARD": "2/2", "PROBER_LANE": "pr"}
    # The command would name proberlib without its folder if that were in the PATH, as in an active venv.
    env["PATH"] = "/usr/bin:/bin"
    done = run(folder, *flags, env=env)
    assert "# saw it's me a b" in done.stdout, done
    kept = tmp_path / "out put" / "failed" / "it's\n$(odd)"
    assert "it's me" in (kept / "conf" / "nginx.conf").read_text()
    assert "start worker process" in (kept / "logs" / "error.log").read_text()

    [command] = re.findall("^# rerun: (.*)", done.stdout, re.MULTILINE)
    again = support.command("/usr/bin/env", "-i", "PATH=/usr/bin:/bin", "bash", "-c", command, cwd=tmp_path)
    assert (again.returncode, again.stdout) == (1, "# saw it's me a b\n"), again


@pytest.mark.parametrize("signum", [signal.SIGINT, support.weekly(signal.SIGTERM)])
def test_an_interrupted_batch_ends_its_servers_and_leaves_no_green_report(batch, tmp_path, signum):
    pids = tmp_path / "pids"
    pids.touch()
    hangs = {"driver.sh": f"echo $PROBER_SERVER_PID $$ >>{pids}; sleep 100"}
    command = [support.SCRIPTS / "proberlib", "run", batch(a=PASS, b=hangs, c=hangs, d=hangs), "-j2", "--junit=r.xml"]
    # A shell's background job, which these tests may be, ignores SIGINT and hands that down.
    command = ["env", "--default-signal=INT", *command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as running:
        try:
            assert wait_until(lambda: len(pids.read_text().split()) == 4, 30)
        finally:
            os.killpg(running.pid, signum)
        stdout, stderr = running.communicate(timeout=30)
    assert (running.returncode, stderr) == (128 + signum, "")
    assert stdout.endswith("Bail out! the run did not finish\n")
    assert [psutil.pid_exists(int(pid)) for pid in pids.read_text().split()] == [False] * 4
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("failures") == "1"


def test_scenarios_of_one_name_get_logs_of_their_own(run, tmp_path):
    done = run(*(support.write_scenario(tmp_path / parent / "x", SKIP) for parent in "ab"))
    assert [outcome["log"] for outcome in done.outcomes["outcomes"]] == ["logs/x.log", "logs/x-2.log"]


def test_a_scenario_without_checks_fails_and_a_nested_group_is_pointed_out(batch, run):
    done = run(batch(**{"a": {}, "group/b": PASS, "notes": {"nginx.conf": None}}))
    assert verdicts(done) == ["not ok 1 - a"]
    assert re.fullmatch(r"# the scenarios in \S+/group are not run; name that folder too\n", done.stderr)


@pytest.mark.parametrize(
    "words",
    [
        "--jobs 0",
        "--jobs x",
        "--shard 0/2",
        "--shard 3/2",
        "--shard 1",
        "--lane daily",
        "--junit /dev/null/r",
        "nosuch",
    ],
)
def test_bad_usage_is_refused_before_anything_runs(run, words):
    done = run("bundled", *words.split())
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done


def old_command(script, *words, cwd, **env):
    return support.command(support.ROOT / "bin" / script, *words, cwd=cwd, env=env)


def test_the_old_batch_command_takes_a_flavor_a_version_and_our_flags(tmp_path):
    tells = {"requires": '#!/bin/sh\necho "$2 $3"\nexit 1\n'}
    support.write_scenario(tmp_path / "scenarios" / "a", PASS)
    support.write_scenario(tmp_path / "scenarios" / "b", tells)
    done = old_command("test-scenarios.sh", "nginx", "1.2.3-x", "--no-skips", cwd=tmp_path, PROBER_PORT="1")
    assert verdicts(done) == ["ok 1 - a", "not ok 2 - b (skipped but not allowlisted: nginx 1.2.3-x)"], done
    assert done.returncode == 1


@pytest.mark.weekly
def test_the_old_batch_command_runs_what_its_pattern_matches(tmp_path):
    support.write_scenario(tmp_path / "my tests" / "a", PASS)
    done = old_command("test-scenarios.sh", cwd=tmp_path, PROBER_SCENARIOS="my tests/*/")
    assert (done.returncode, verdicts(done)) == (0, ["ok 1 - a"]), done
    done = old_command("test-scenarios.sh", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "Bail out! no scenario folder matches ./scenarios/*/\n")


def test_the_old_valgrind_command_asks_for_valgrind(batch, tmp_path):
    tells = {"requires": '#!/bin/sh\necho "${PROBER_VALGRIND%% *} x$PROBER_TIMEOUT_SCALE"\nexit 1\n'}
    done = old_command("valgrind-scenarios.sh", cwd=tmp_path, PROBER_SCENARIOS=str(batch(a=tells)))
    assert re.search("# SKIP valgrind (x40|is not installed)", done.stdout), done


def test_the_old_valgrind_command_skips_without_valgrind(tmp_path):
    (tmp_path / "bash").symlink_to(Path("/bin/bash"))
    runs = [old_command("valgrind-scenarios.sh", *f, cwd=tmp_path, PATH=str(tmp_path)) for f in ((), ("--no-skips",))]
    assert [(done.returncode, done.stdout) for done in runs] == [
        (status, "1..0 # SKIP valgrind is not installed\n") for status in (0, 1)
    ]
