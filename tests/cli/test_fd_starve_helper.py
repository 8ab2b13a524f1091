import pytest

from tests import support

STARVABLE = {"main": "worker_rlimit_nofile 32;", "events": "accept_mutex_delay 20ms;"}


@pytest.mark.parametrize(("status", "expected"), [(0, 0), (2, 1)])
def test_alone_the_command_runs_while_the_worker_is_starved(serve, status, expected):
    server = serve(probe=True, **STARVABLE)
    script = f"ls /proc/{server.snapshot('pid')['pid']}/fd | wc -l; exit {status}"
    done = support.command("prober_fd_starve", server.host, server.port, "--", "sh", "-c", script)
    assert (done.returncode, done.stdout.splitlines()[1]) == (expected, "32"), done.stderr
    assert "recovered" in done.stdout
    assert server.get().status == 200


def test_the_command_does_not_run_without_starvation(serve):
    server = serve(probe=True)
    done = support.command("prober_fd_starve", server.host, server.port, "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (1, "")
    assert "not lowered" in done.stderr


def test_under_the_runner_gauges_can_be_read_at_emfile(run_scenario):
    driver = 'prober_fd_starve $AT -- proberlib snapshot "$PROBER_SERVER_PID"'
    done = run_scenario(
        {"nginx.conf": support.conf(**STARVABLE), "driver.sh": driver, "env": "PROBER_ALLOW_LOG='[(]24: '"}
    )
    assert done.returncode == 0, done
    assert next(line for line in done.stdout.splitlines() if line.startswith("fds ")).endswith(" 32")
