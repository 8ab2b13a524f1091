"""No output is lost without a word and an exit status that says so."""

import json
import shlex
import subprocess
import sys

import pytest

from proberlib.waiting import wait_until
from tests import support

PASS = {"driver.sh": "echo 1..1; echo ok 1"}
HUNT = "proberlib hunt --location 'return 204;' --op get --ops 20 --settle 40"
LOSSES = {">/dev/full": "No space left on device", ">&-": "Bad file descriptor"}


@pytest.fixture
def shell(tmp_path):
    support.write_scenario(tmp_path / "a", PASS)
    (tmp_path / "a.rule").write_text("name a\nsend a\n")
    return lambda line: support.command("/bin/bash", "-c", f"PATH={support.SCRIPTS}:$PATH; {line}", cwd=tmp_path)


@pytest.mark.parametrize("loss", support.weekly_except(LOSSES, ">/dev/full"))
@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("proberlib run a", 2),
        support.weekly("proberlib run a --shard 1/1", 2),
        (HUNT, 2),
        ("proberlib --version", 2),
        ("proberlib bound --help", 125),
        ("prober --check a.rule", 2),
        ("prober --help", 2),
        ("prober_slope_check --help", 1),
    ],
)
def test_a_lost_stdout_is_an_error(shell, command, status, loss):
    done = shell(f"{command} {loss}")
    assert done.returncode == status, done
    assert done.stderr.endswith(f": cannot write to stdout: {LOSSES[loss]}\n") and "Traceback" not in done.stderr


def test_the_files_are_written_all_the_same(shell, tmp_path):
    shell("proberlib run a --junit r.xml <&- >&- 2>&-")
    assert 'failures="0"' in (tmp_path / "r.xml").read_text()
    assert (tmp_path / "prober.out/logs/a.log").read_text().startswith("1..1\nok 1\n# a: passed")


@pytest.mark.parametrize("loss", support.weekly_except(LOSSES, ">&-"))
def test_a_lost_stderr_changes_neither_stdout_nor_the_status(shell, loss):
    done = shell(f"proberlib run a 2{loss}; echo $?; proberlib run missing 2{loss}; echo $?")
    assert done.stdout == "1..1\nok 1\n0\n2\n"


@pytest.mark.parametrize("loss", LOSSES)
def test_a_command_that_prints_nothing_needs_no_stdout(shell, loss):
    assert shell(f"proberlib bound -- sh -c 'exit 7' {loss}").returncode == 7


def test_a_reader_that_left_gives_the_status_of_sigpipe(shell):
    done = shell("exec 3> >(true); wait $!; proberlib run a >&3")
    assert (done.returncode, "Traceback" in done.stderr) == (141, False)


@pytest.mark.weekly
def test_a_slow_reader_of_a_non_blocking_pipe_gets_everything(shell, tmp_path):
    support.write_scenario(tmp_path / "a", {"driver.sh": "echo ok; seq 100000"})
    unblock = shlex.join([sys.executable, "-c", "import os; os.set_blocking(1, False)"])
    done = shell(f"{{ {unblock}; proberlib run a; }} | {{ while read -r; do ((++n)); done; echo $n; }}")
    assert done.stdout == "100001\n"


def test_a_report_on_a_full_disk_is_named_and_costs_nothing_else(shell, tmp_path):
    done = shell(f"{HUNT} --json /dev/full --html r.html")
    assert (done.returncode, done.stderr) == (2, "proberlib hunt: cannot write /dev/full: No space left on device\n")
    assert "verdict: clean" in done.stdout and "clean" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("fault", "file"),
    [("ln -sf /dev/full r.xml", "r.xml"), ("cd prober.out; rm outcomes.json; mkdir outcomes.json", "outcomes.json")],
)
def test_a_file_that_fails_during_a_batch_is_named_after_the_verdicts(run, tmp_path, fault, file):
    support.write_scenario(tmp_path / "t/a", {"driver.sh": f"cd {tmp_path}; {fault}; echo ok"})
    support.write_scenario(tmp_path / "t/b", PASS)
    done = run("t", "--junit", "r.xml")
    assert done.stdout.endswith("ok 2 - b\n# 2 passed, 0 failed, 0 skipped\n"), done
    assert (done.returncode, done.stderr.count("\n"), f"{file}: " in done.stderr) == (2, 1, True), done


def test_a_log_that_cannot_grow_is_named_and_hides_no_failure(shell, tmp_path):
    support.write_scenario(tmp_path / "a", {"driver.sh": "seq 100000; echo not ok"})
    done = shell("ulimit -f 100; proberlib run a")
    assert (done.returncode, "cannot write prober.out/logs/a.log: File too large" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    "second",
    [
        "proberlib run a",
        support.weekly("proberlib bound --output prober.out -- true"),
        support.weekly("pytest -n1 --prober-scenarios=a"),
    ],
)
def test_a_run_keeps_out_of_a_folder_that_another_is_using(shell, tmp_path, second):
    waits = f"touch {tmp_path}/started; until [[ -e {tmp_path}/go ]]; do sleep 0.02; done; echo not ok; exit 1"
    first = [support.SCRIPTS / "proberlib", "run", support.write_scenario(tmp_path / "t/a", {"driver.sh": waits})]
    with subprocess.Popen(first, cwd=tmp_path):
        try:
            assert wait_until((tmp_path / "started").exists, 30)
            done = shell(f"{second} 2>&1")
        finally:
            (tmp_path / "go").touch()
    assert (done.returncode, "prober.out/run-2" in done.stdout) == (0, True), done
    folders = [tmp_path / "prober.out", tmp_path / "prober.out/run-2"]
    outcomes = [json.loads((folder / "outcomes.json").read_text())["outcomes"][0] for folder in folders]
    assert [outcome["status"] for outcome in outcomes] == ["failed", "passed"]
    assert (folders[0] / "logs/a.log").read_text().startswith("not ok")


def test_the_longest_names_get_files_of_their_own(run, tmp_path):
    names = ["x" * 254 + "a", "x" * 254 + "b", "é" * 125]
    for number, name in enumerate(names):
        support.write_scenario(tmp_path / "t" / name, {"driver.sh": f"echo '# {number}'; exit 1"})
    done = run("t", "--junit", "r.xml")
    outcomes = done.outcomes["outcomes"]
    assert (done.red, [outcome["name"] for outcome in outcomes]) == ([1, 2, 3], names), done
    assert [(done.output / outcome["log"]).read_text()[:3] for outcome in outcomes] == ["# 0", "# 1", "# 2"]
    assert len(list(done.output.glob("failed/*/conf"))) == len(list(done.output.glob("logs/*.error.log"))) == 3
