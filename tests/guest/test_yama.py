"""An ordinary user under Yama, which lets only a process's ancestors read its memory."""

import re
from pathlib import Path

import pytest

from tests import support
from tests.guest.cgroups import USER

SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")

# A driver is the worker's cousin, not its ancestor.
PEEK = """
echo 1..1
worker=$(</proc/$PROBER_SERVER_PID/task/$PROBER_SERVER_PID/children)
if (: <"/proc/${worker%% *}/mem"); then echo "ok 1 - opened"; else echo "ok 1 - refused"; fi
"""


@pytest.fixture
def run_at_scope(launch, finish):
    def run(scope, scenario):
        SCOPE.write_text(str(scope))
        return finish(launch("run", scenario, "--output", "out", user=USER))

    yield run
    SCOPE.write_text("0")


@pytest.mark.parametrize(("scope", "result"), [(0, "opened"), (1, "refused")])
def test_yama_keeps_a_driver_out_of_the_workers_memory(run_at_scope, folder, scope, result):
    run = run_at_scope(scope, support.write_scenario(folder / "peek", {"driver.sh": PEEK}))
    assert f"ok 1 - {result}" in run.stdout, run
    assert ("/mem: Permission denied" in run.stderr) == (result == "refused"), run


def test_fd_starve_measures_and_passes(run_at_scope):
    run = run_at_scope(1, support.ROOT / "scenarios" / "fd-starve")
    assert (run.returncode, run.red) == (0, []), run
    assert run.outcomes["summary"]["passed"] == 1
    assert "SKIP" not in run.stdout
    # This gauge is nowhere but in the worker's memory.
    assert "cycle_used" in run.stdout, run


def test_fd_starve_does_not_pass_when_even_ancestors_are_kept_out(run_at_scope):
    run = run_at_scope(2, support.ROOT / "scenarios" / "fd-starve")
    assert run.outcomes["summary"]["passed"] == 0, run
    assert "ptrace_scope" in run.stdout + run.stderr, run


def test_a_hunt_names_the_line_in_a_worker_and_in_the_master(launch, finish):
    leaks = ("--location", "leak file;", "--http", "leak_on_reload malloc;")
    briefly = ("--op", "get,reload", "--ops", "40", "--settle", "50")
    SCOPE.write_text("1")
    try:
        run = finish(launch("hunt", "--load", support.LEAKY, *leaks, *briefly, user=USER))
    finally:
        SCOPE.write_text("0")
    assert (run.returncode, run.stdout.count(f"leak in {support.LEAKY.name}: 1 ")) == (1, 2), run
    assert re.search(r"leaky_lose_block +memory\.c:\d+", run.stdout), run
