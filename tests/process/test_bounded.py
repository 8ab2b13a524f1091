import shlex
import subprocess
import sys

import pytest

from proberlib import ProberError, run_bounded
from proberlib.process.tail import KEPT_BYTES
from tests.process.trees import LEFTOVERS, bash, existing, recorded


def test_output_and_status_come_back():
    done = run_bounded(bash(r"cat; echo out; printf 'err\xff' >&2; exit 7"))
    assert (done.status, done.returncode, done.exit_code, done.signal) == ("failed", 7, 7, None)
    assert (done.stdout, done.stderr, done.truncated, done.memory) == ("out\n", "err\ufffd", False, None)


def test_streams_can_be_files(tmp_path):
    (tmp_path / "in").write_text("text")
    with open(tmp_path / "in") as source, open(tmp_path / "out", "w") as sink:
        done = run_bounded(["cat"], stdin=source, stdout=sink)
    assert (done.status, done.stdout, (tmp_path / "out").read_text()) == ("passed", "", "text")


def test_a_grandchild_that_holds_stdout_does_not_hold_us(tmp_path):
    done = run_bounded(bash(f"{LEFTOVERS['grandchild that holds stdout'][0]}; echo done"), cwd=tmp_path)
    assert (done.status, done.stdout) == ("passed", "done\n")
    assert existing(recorded(tmp_path)) == []
    assert "sleep 60" in done.line()


def test_a_timeout_keeps_the_output_and_is_no_pass_even_if_the_command_exits_0():
    done = run_bounded(bash("trap 'exit 0' TERM; echo began; sleep 60 & wait"), timeout=0.5)
    assert (done.status, done.returncode, done.stdout) == ("timeout", 0, "began\n")


def test_a_timeout_that_is_over_before_the_start_is_a_timeout():
    assert run_bounded(["sleep", "60"], timeout=1e-9).status == "timeout"


def test_a_gigabyte_of_output_does_not_grow_the_caller():
    # The caller is itself bounded, which also shows that runs nest.
    code = """
import proberlib
done = proberlib.run_bounded(["sh", "-c", "head -c 1G /dev/zero; echo end"])
print(len(done.stdout), done.truncated, done.stdout[-4:], end="")
"""
    done = run_bounded([sys.executable, "-c", code], max_memory="96M", memory_mechanism="watchdog")
    assert (done.status, done.stdout, done.reaped) == ("passed", f"{KEPT_BYTES} True end\n", [])


def test_a_nested_run_that_is_left_behind_is_swept(tmp_path):
    code = "import proberlib; proberlib.run_bounded(['sh', '-c', 'echo $$ >pids; exec sleep 60'])"
    done = run_bounded(bash(shlex.join([sys.executable, "-c", code]) + " & ready"), cwd=tmp_path)
    assert done.status == "passed"
    assert existing(recorded(tmp_path)) == []


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"max_memory": "0"}, {"memory_mechanism": "x"}, {"stdout": subprocess.PIPE}]
)
def test_a_bad_argument_runs_nothing(options, tmp_path):
    with pytest.raises(ProberError):
        run_bounded(["touch", tmp_path / "ran"], **options)
    assert not (tmp_path / "ran").exists()
