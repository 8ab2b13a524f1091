import json
import os
import pty
import shlex
import signal
import subprocess
from contextlib import contextmanager

import pytest

from proberlib.process.channel import readable
from tests import support
from tests.process.trees import allocator, bash, existing, recorded

BOUND = [str(support.SCRIPTS / "proberlib"), "bound"]


@pytest.fixture
def bound(tmp_path):
    return lambda *words, **options: support.command(*BOUND, *words, cwd=tmp_path, start_new_session=True, **options)


def outcome_in(folder):
    [outcome] = json.loads((folder / "outcomes.json").read_text())["outcomes"]
    return outcome


def test_stdio_passes_through_and_the_line_goes_to_stderr(bound, tmp_path):
    done = bound("--", *bash("cat; echo err >&2; sleep 60 & echo $! >pids; exit 3"), input="in\n")
    assert (done.returncode, done.stdout) == (3, "in\n")
    own, line = done.stderr.splitlines()
    [pid] = recorded(tmp_path)
    assert own == "err"
    assert line.endswith(f"exit code 3; reaped sleep 60 (pid {pid}, SIGTERM)")
    assert existing([pid]) == []
    assert os.listdir(tmp_path) == ["pids"]


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["true"], 0, "true: passed"),
        (["--timeout", "0.1", "--", "sleep", "60"], 124, "sleep: timeout"),
        ([], 125, "no command"),
        (["--nonsense", "--", "true"], 125, "--nonsense"),
        (["--max-memory", "512", "--", "true"], 125, "at least 1M"),
        (["--output", "/dev/null/x", "--", "echo", "ran"], 125, "output folder"),
        (["--", "/dev/null"], 126, "Permission denied"),
        (["--", "no-such-program"], 127, "No such file"),
        (["--", *bash("kill -USR1 $$")], 128 + signal.SIGUSR1, "killed by SIGUSR1"),
    ],
)
def test_exit_statuses(bound, words, status, said):
    done = bound(*words)
    assert (done.returncode, done.stdout) == (status, "")
    assert said in done.stderr
    assert "Traceback" not in done.stderr


def test_the_commands_own_flags_are_left_to_it(bound):
    assert bound("--", "echo", "--timeout", "--", "x").stdout == "--timeout -- x\n"
    assert bound("echo", "--timeout", "--", "x").stdout == "--timeout -- x\n"


def test_out_of_memory_is_on_the_line_and_in_the_file(bound, tmp_path):
    env = {"PROBER_MAX_MEMORY": "64M", "PROBER_MEMORY_MECHANISM": "watchdog"}
    done = bound("--output", "out", "--", *allocator(hold_s=30), env=env)
    note, line = done.stderr.splitlines()
    assert done.returncode == 137
    assert note.endswith("memory is limited to 64 MiB by the watchdog alone")
    assert "killed by SIGKILL; out of memory: peak" in line
    assert outcome_in(tmp_path / "out")["memory"]["exceeded"] is True


def test_the_environment_and_further_descriptors_arrive_unchanged():
    command = shlex.join(BOUND)
    script = f"env -i A=1 {command} env; {command} cat <(echo a) /dev/fd/3 3<<<b <&-"
    assert subprocess.check_output(bash(script), text=True) == "A=1\na\nb\n"


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_sweeps_and_keeps_the_outcome(signum, tmp_path):
    script = "trap 'exit 0' TERM; setsid sleep 60 & echo $! >pids; wait"
    argv = ["env", "--default-signal", *BOUND, "--output", ".", *bash(script)]
    with subprocess.Popen(argv, cwd=tmp_path, start_new_session=True) as caller:
        pids = recorded(tmp_path)
        caller.send_signal(signum)
        assert caller.wait() == 128 + signum
    assert existing(pids) == []
    outcome = outcome_in(tmp_path)
    assert (outcome["status"], outcome["reason"]) == ("failed", "interrupted")
    assert pids[0] in [process["pid"] for process in outcome["reaped"]]


@contextmanager
def on_a_terminal(script, folder):
    keyboard, terminal = pty.openpty()
    argv = ["setsid", "--ctty", "env", "--default-signal", *BOUND, *bash(script)]
    screen = b""

    def expect(text):
        nonlocal screen
        while text not in screen:
            assert readable([keyboard], 30), screen
            screen += os.read(keyboard, 4096)

    with subprocess.Popen(argv, cwd=folder, stdin=terminal, stdout=terminal, stderr=terminal) as caller:
        try:
            yield caller, lambda keys: os.write(keyboard, keys), expect
        finally:
            os.close(keyboard)
            os.close(terminal)


def test_a_command_can_use_the_terminal(tmp_path):
    with on_a_terminal('read -r a; read -r b </dev/tty; echo "got $a $b"', tmp_path) as (caller, press, expect):
        press(b"one\ntwo\n")
        expect(b"got one two")
        assert caller.wait() == 0


def test_ctrl_c_reaches_the_command_and_the_rest_is_swept(tmp_path):
    script = "trap 'sleep 0.1 && echo tidied; exit' INT; setsid sleep 60 & echo $! >pids; wait"
    with on_a_terminal(script, tmp_path) as (caller, press, expect):
        pids = recorded(tmp_path)
        press(b"\x03")
        expect(b"tidied")
        expect(b"interrupted")
        assert caller.wait() == 130
    assert existing(pids) == []
