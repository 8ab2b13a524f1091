"""The two waits of a reload, which the runner does for a driver."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from proberlib.errors import CheckFailed
from proberlib.scenario.compat import wait_service
from proberlib.scenario.compat.kit import Kit
from tests import support
from tests.scenario.drivers import assert_held, asserting

# The wait as a function of lib.sh, and as a command on the PATH.
either_way = pytest.mark.parametrize("way", ["", "command"])


@either_way
def test_the_runner_reloads_for_a_driver_and_tells_it_what_went_wrong(run_scenario, way):
    driver = rf"""
        . "$PROBER_LIB"
        # The commands themselves could not even start with this.
        mkdir -p broken/proberlib; echo 'raise SystemExit(9)' >broken/proberlib/__init__.py
        old=$(prober_probe_pid $AT)
        PYTHONPATH=$PWD/broken gives 0 {way} prober_signal_wait HUP $PROBER_SERVER_PID $AT 9000
        PYTHONPATH=$PWD/broken gives 0 {way} prober_drain_wait $PROBER_SERVER_PID 1 9000
        gives 0 gone $old
        PYTHONPATH=$PWD/broken gives 9 {way} prober_drain_wait $$ 1 9000

        PROBER_TIMEOUT_SCALE=2 gives 1 {way} prober_drain_wait $PROBER_SERVER_PID 2 10 2>said
        is "$(cat said)" "prober_drain_wait: not drained after 0.02 s: the master has 1 children, want 2"
        PROBER_TIMEOUT_SCALE=x gives 64 {way} prober_drain_wait $PROBER_SERVER_PID 1 10
        gives 64 {way} prober_signal_wait HUP $PROBER_SERVER_PID 127.0.0.1 70000 10
        PROBER_SOCKET= gives 0 {way} prober_drain_wait $PROBER_SERVER_PID 1 9000
        export -n PROBER_PYTHON
        gives 64 prober_drain_wait
    """
    assert_held(run_scenario({"driver.sh": asserting(driver)}))


def test_the_runner_signals_no_process_but_its_own_master(run_scenario):
    driver = r"""
        python=$PROBER_PYTHON
        "$python" -c '
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
print("ready", flush=True)
print(signal.sigtimedwait([signal.SIGHUP], 30).si_pid)' >sender &
        other=$!
        eventually test -s sender
        (exec prober_signal_wait HUP $other $AT 10) &
        helper=$!
        gives 1 wait $helper
        wait $other
        is "$(tail -n1 sender)" $helper
    """
    assert_held(run_scenario({"driver.sh": asserting(driver)}))


def test_a_wait_that_its_driver_has_killed_does_not_hold_up_the_runner(run_scenario):
    driver = r"""
        # A master that is stopped cannot reload, and this signal takes effect only once it runs again.
        kill -STOP $PROBER_SERVER_PID
        (exec prober_signal_wait HUP $PROBER_SERVER_PID $AT 999999999) &
        eventually grep -q '^ShdPnd:.*[13579bdf]$' /proc/$PROBER_SERVER_PID/status
        kill $!
        gives 143 wait $!
        kill -KILL $PROBER_SERVER_PID $(cat /proc/$PROBER_SERVER_PID/task/*/children)
    """
    assert "ok 1 - reached the end" in run_scenario({"driver.sh": asserting(driver)}).stdout


def test_waits_run_side_by_side_and_leave_nothing_in_the_private_folder(run_scenario):
    driver = r"""
        (exec prober_drain_wait $PROBER_SERVER_PID 2 999999999) &
        endless=$!
        for _ in 1 2 3 4 5 6; do
            prober_drain_wait $PROBER_SERVER_PID 1 9000 &
            others+=($!)
        done
        for other in "${others[@]}"; do gives 0 wait $other; done
        eventually test -e /proc/$endless/fd/3
        eventually test ! -e "${PROBER_SOCKET%/*}/waits.$endless"
        is "$(cd "${PROBER_SOCKET%/*}" && echo waits*)" waits
        kill $endless
        gives 143 wait $endless
    """
    assert_held(run_scenario({"driver.sh": asserting(driver)}))


def test_a_wait_that_cannot_make_its_fifo_is_left_to_the_command(run_scenario):
    driver = r"""
        mkdir -p broken/proberlib; echo 'raise SystemExit(9)' >broken/proberlib/__init__.py
        PYTHONPATH=$PWD/broken gives 9 sh -c ': >"${PROBER_SOCKET%/*}/waits.$$"; exec "$@"' - \
            prober_drain_wait $PROBER_SERVER_PID 1 9000
    """
    assert_held(run_scenario({"driver.sh": asserting(driver)}))


@pytest.fixture
def launcher(tmp_path):
    """A wait's launcher, whose service is in this process."""
    kit = Kit(tmp_path)
    with closing(wait_service.WaitService(kit.waits)):
        environment = {"PROBER_SOCKET": str(kit.socket), "PROBER_PYTHON": "echo", "ODD": "a=b\nc"}
        yield partial(support.command, kit.bin / "prober_drain_wait", env=environment)


def test_words_and_messages_pass_between_a_launcher_and_the_runner_as_they_are(launcher, monkeypatch):
    words = ["", "two words", "$(x) 'y'\n", r"\n \c %s"]

    def refuse(command, given, environment):
        raise CheckFailed("|".join([command, *given, environment["ODD"]]))

    monkeypatch.setattr(wait_service, "wait_for_driver", refuse)
    done = launcher(*words)
    said = "|".join(["prober_drain_wait", *words, "a=b\nc"])
    assert (done.returncode, done.stderr) == (1, f"prober_drain_wait: {said}\n")


def test_a_bug_in_the_runners_wait_fails_the_command_and_does_not_hang_it(launcher, monkeypatch):
    monkeypatch.setattr(wait_service, "wait_for_driver", lambda *_: 1 / 0)
    done = launcher()
    assert (done.returncode, "internal error: ZeroDivisionError" in done.stderr) == (1, True)


def test_the_runner_declines_a_pid_that_is_not_the_launchers(launcher, tmp_path):
    """A launcher in a pid namespace of its own gives such a number."""
    answers = tmp_path / f"waits.{os.getppid()}"
    os.mkfifo(answers)
    with open(answers, "r+b", buffering=0) as answer:
        (tmp_path / "waits").write_text(f"{os.getppid()}\n")
        assert (answer.readline(), answer.readline()) == (b"\n", b"declined \n")


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_launcher_does_not_wait_for_a_runner_that_is_gone(tmp_path, shell):
    kit = Kit(tmp_path)
    os.mkfifo(kit.waits)
    command = [shutil.which(shell), "-u", kit.bin / "prober_drain_wait", "word"]
    environment = {"PROBER_SOCKET": str(kit.socket), "PROBER_PYTHON": "echo"}
    done = support.command(*command, env=environment)
    assert (done.stdout, done.stderr) == ("-m proberlib.cli.lib prober_drain_wait word\n", "")

    with open(kit.waits, "r+b", buffering=0) as requests, ThreadPoolExecutor() as pool:
        running = pool.submit(support.command, *command, env=environment)
        Path(f"{kit.waits}.{int(requests.readline())}").write_text("\n")
    done = running.result()
    assert (done.returncode, done.stderr) == (1, "prober_drain_wait: the runner hung up\n")
