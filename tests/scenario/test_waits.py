"""The two waits of a reload, which the runner does for a driver."""

import pytest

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
