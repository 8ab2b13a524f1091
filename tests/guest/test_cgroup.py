"""`proberlib bound` and `proberlib run` under the kernel's own memory limit."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from proberlib.waiting import wait_until
from tests import support
from tests.guest.cgroups import ROOT, USER, below, delegate, leaf_under
from tests.process.trees import MIB, all_end, allocator, allocators, bash, recorded

BOUND = ("bound", "--max-memory", "48M", "--timeout", "200", "--output", "out")
WHERE = ("cat", "/proc/self/cgroup")
UNTIL_TOLD = bash("echo $$ >>pids; until [ -e go ]; do sleep 0.2; done")


def memory_of(run):
    return run.outcomes["outcomes"][0]["memory"]


def assert_killed_by_its_cgroup(run, limit=48 * MIB):
    [outcome] = run.outcomes["outcomes"]
    memory = outcome["memory"]
    assert (outcome["status"], outcome["signal"]) == ("failed", "SIGKILL"), run
    assert (memory["mechanism"], memory["limit"], memory["exceeded"]) == ("cgroup", limit, True), run
    assert memory["oom_kill"] > 0
    assert 0.9 * limit < memory["peak"] < 1.1 * limit
    assert run.outcomes["summary"] == {"passed": 0, "failed": 1, "skipped": 0, "timeout": 0, "out_of_memory": 1}


def assert_fell_back(run, why):
    assert run.returncode == 0, run
    assert memory_of(run)["mechanism"] == "rlimit"
    assert why in run.stderr


def test_root_bounds_the_whole_tree_and_leaves_no_cgroup(launch, finish):
    run = finish(launch(*BOUND, *allocators(4, 16)))
    assert_killed_by_its_cgroup(run)
    assert run.returncode == 137
    assert "by the cgroup /sys/fs/cgroup/proberlib-" in run.stderr
    assert "out of memory" in run.stderr and "oom_kill" in run.stderr
    assert below(ROOT) == []


def test_a_plain_sigkill_is_not_out_of_memory(launch, finish):
    run = finish(launch(*BOUND, *bash("ulimit -v; kill -KILL $$")))
    assert (run.returncode, run.stdout) == (137, "unlimited\n")
    assert (memory_of(run)["exceeded"], memory_of(run)["oom_kill"]) == (False, 0)
    assert run.outcomes["summary"]["out_of_memory"] == 0


def test_swap_is_no_way_round(launch, finish):
    Path("/sys/block/zram0/disksize").write_text("512M")
    subprocess.run("/.guest/busybox mkswap /dev/zram0 && /.guest/busybox swapon /dev/zram0", shell=True, check=True)
    try:
        assert_killed_by_its_cgroup(finish(launch(*BOUND, *allocator(96))))
    finally:
        subprocess.run(["/.guest/busybox", "swapoff", "/dev/zram0"], check=True)


def test_a_user_below_a_delegated_parent(launch, finish, cgroup):
    leaf = leaf_under(cgroup)
    delegate(cgroup)
    assert_killed_by_its_cgroup(finish(launch(*BOUND, *allocator(), inside=leaf, user=USER)))
    assert below(cgroup) == [leaf]


def test_a_user_alone_in_a_delegated_cgroup_stays_within_it_and_restores_it(launch, finish, cgroup):
    delegate(cgroup)
    (cgroup / "memory.max").write_text("400M")
    run = finish(launch(*BOUND, *bash(f"{shlex.join(WHERE)}; {shlex.join(allocator())}"), inside=cgroup, user=USER))
    assert_killed_by_its_cgroup(run)
    assert run.stdout.startswith(f"0::/{cgroup.name}/proberlib-")
    assert below(cgroup) == []
    assert (cgroup / "cgroup.subtree_control").read_text().split() == []


def test_a_user_with_nothing_delegated_falls_back(launch, finish, cgroup):
    assert_fell_back(finish(launch(*BOUND, "true", inside=cgroup, user=USER)), "Permission denied")


def test_a_forced_cgroup_that_cannot_be_had_runs_nothing(launch, finish, cgroup, folder):
    run = finish(launch(*BOUND, "--memory-mechanism", "cgroup", "touch", "ran", inside=cgroup, user=USER))
    assert run.returncode == 125
    assert "Delegate=yes" in run.stderr
    assert not (folder / "ran").exists()


def test_a_cgroup_that_can_be_made_but_not_joined_is_removed(launch, finish, cgroup):
    leaf = leaf_under(cgroup)
    cgroup.chmod(0o777)
    assert_fell_back(finish(launch(*BOUND, "true", inside=leaf, user=USER)), "cannot join")
    assert below(cgroup) == [leaf]


def test_a_read_only_mount_falls_back(launch, finish):
    script = f'mount -o remount,bind,ro {ROOT} && exec "$@"'
    wrap = ("/.guest/busybox", "unshare", "-m", "/.guest/busybox", "sh", "-c", script, "sh")
    assert_fell_back(finish(launch(*BOUND, "true", wrap=wrap)), "Read-only file system")


@pytest.mark.parametrize(("name", "value"), [("memory.max", "400M"), ("pids.max", "100")])
def test_a_limit_on_the_callers_cgroup_is_never_escaped(launch, finish, cgroup, name, value):
    (cgroup / name).write_text(value)
    # The shell stays as a neighbour, who is not ours to move.
    run = finish(launch(*BOUND, *WHERE, inside=cgroup, wrap=("sh", "-c", '"$@"; exit', "sh")))
    assert_fell_back(run, f"would escape {cgroup}/{name}")
    assert run.stdout == f"0::/{cgroup.name}\n"


def test_a_kill_by_a_limit_further_up_is_told_apart(launch, finish, cgroup):
    leaf = leaf_under(cgroup)
    (cgroup / "memory.max").write_text("160M")
    run = finish(launch(*BOUND, "--max-memory", "900M", *allocator(), inside=leaf))
    assert memory_of(run)["exceeded"] is False
    assert memory_of(run)["oom_kill"] > 0
    assert "out of memory at a limit outside this run" in run.stderr


def test_a_nested_run_stays_under_the_outer_limit(launch, finish):
    inner = (sys.executable, "-m", "proberlib", "bound", "--max-memory", "900M", *allocator())
    assert_killed_by_its_cgroup(finish(launch(*BOUND, "--max-memory", "96M", *inner)), 96 * MIB)
    assert below(ROOT) == []


def test_the_cgroup_goes_when_the_caller_is_killed(launch, folder):
    caller = launch(*BOUND, *UNTIL_TOLD)
    pids = recorded(folder)
    assert len(below(ROOT)) == 1
    caller.kill()
    assert all_end(pids)
    assert wait_until(lambda: not below(ROOT), 30)


def test_the_cgroup_goes_when_the_supervisor_is_killed(launch, finish, folder):
    caller = launch(*BOUND, *UNTIL_TOLD)
    pids = recorded(folder)
    subprocess.run(bash(f"kill -KILL $(</proc/{caller.pid}/task/{caller.pid}/children)"), check=True)
    assert finish(caller).returncode == 137
    assert all_end(pids)
    assert below(ROOT) == []


def test_a_scenario_whose_driver_allocates_past_the_limit(launch, finish, folder):
    case = support.write_scenario(folder / "greedy", {"driver.sh": f"echo 1..1; {shlex.join(allocator())}"})
    run = finish(launch("run", case, "--max-memory", "96M", "--output", "out"))
    assert run.returncode == 1, run
    assert_killed_by_its_cgroup(run, 96 * MIB)
    assert "oom_kill" in (run.output / run.outcomes["outcomes"][0]["log"]).read_text()
    assert below(ROOT) == []
