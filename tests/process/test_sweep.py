import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from proberlib.process.limits import Limits
from proberlib.process.resident import tree
from proberlib.process.resident.sweep import MAX_LISTED
from proberlib.process.supervisor import Supervisor
from proberlib.waiting import wait_until
from tests.process.trees import LEFTOVERS, all_end, bash, existing, python, recorded


@pytest.mark.parametrize("case", LEFTOVERS)
def test_what_a_normal_exit_leaves_is_ended_and_named(case, tmp_path):
    script, last_signal = LEFTOVERS[case]
    # What heeds SIGTERM must not be made to sit out the grace period.
    with Supervisor(Limits(grace=0.1 if last_signal == "SIGKILL" else 600)) as supervisor:
        job = supervisor.start(bash(script), phase="driver", cwd=tmp_path)
        assert job.wait() == 0
        left = existing(recorded(tmp_path))
        assert left, "the control: without a sweep they live on"
        reaped = job.sweep()
        assert existing(recorded(tmp_path)) == []
        assert {(pid, last_signal, "driver") for pid in left[:1]} <= {(r.pid, r.signal, r.phase) for r in reaped}
        assert job.sweep() == reaped
    assert supervisor.close().reaped == reaped


def test_a_timeout_uses_the_same_sweep(tmp_path):
    """One run holds every case, so that they can share a time limit that is long enough to start in."""
    with Supervisor(Limits(timeout=3, grace=0.1)) as supervisor:
        jobs = {}
        for case, (script, _) in LEFTOVERS.items():
            (tmp_path / case).mkdir()
            jobs[case] = supervisor.start(bash(f"{script}; exec sleep 60"), phase="driver", cwd=tmp_path / case)
        for case, job in jobs.items():
            assert job.wait() < 0, case
            # No one has called sweep() or close().
            assert all_end(recorded(tmp_path / case)), case
        assert supervisor.ended_early == "timeout"
    assert supervisor.close().timed_out


def test_a_clean_exit_reaps_nothing():
    with Supervisor() as supervisor:
        job = supervisor.start(bash("sleep 0 & wait"), phase="driver")
        assert (job.wait(), job.sweep()) == (0, [])


def test_a_child_is_named_by_what_it_became():
    with Supervisor() as supervisor:
        supervisor.start(bash("sleep 300 &"), phase="driver").wait()
    assert [process.command for process in supervisor.close().reaped] == ["sleep 300"]


def test_a_handler_may_run_commands_to_clean_up(tmp_path):
    script = "trap 'sleep 0.1 && touch cleaned; exit 3' TERM; sleep 60 & echo $! >pids; wait"
    with Supervisor(Limits(grace=60)) as supervisor:
        job = supervisor.start(bash(script), phase="driver", cwd=tmp_path)
        recorded(tmp_path)
        job.sweep()
        assert job.wait() == 3
    assert (tmp_path / "cleaned").exists()


def test_a_process_that_keeps_changing_its_pid_is_caught(tmp_path):
    code = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
end = time.monotonic() + 30
while time.monotonic() < end:
    if os.fork():
        os._exit(0)
print("outlived the sweep")
"""
    reader, writer = os.pipe()
    with Supervisor(Limits(grace=0.05)) as supervisor:
        supervisor.start(python(code), phase="driver", stdout=writer).wait()
        os.close(writer)
    with open(reader) as output:
        assert output.read() == ""
    assert not [warning for warning in supervisor.close().warnings if "survived" in warning]


def test_the_children_of_any_thread_are_found(tmp_path):
    code = """
import os, subprocess, threading
def work():
    child = subprocess.Popen(["sleep", "60"])
    with open("pids", "w") as file:
        print(child.pid, file=file)
    child.wait()
threading.Thread(target=work).start()
"""
    with Supervisor() as supervisor:
        job = supervisor.start(python(code), phase="driver", cwd=tmp_path)
        expected = [job.pid, *recorded(tmp_path)]
        assert [process.pid for process in job.sweep()] == expected


def test_a_crowd_is_ended_and_counted():
    with Supervisor() as supervisor:
        supervisor.start(bash(f"for _ in {{1..{MAX_LISTED + 7}}}; do sleep 60 & done"), phase="driver").wait()
    ending = supervisor.close()
    assert len(ending.reaped) == MAX_LISTED
    assert ending.warnings == ["7 more processes were reaped than are listed"]


def test_an_orphan_that_exits_is_reaped_at_once(tmp_path):
    with Supervisor() as supervisor:
        job = supervisor.start(bash("sleep 60 & echo $! >pids; sleep 60 &"), phase="server", cwd=tmp_path)
        job.wait()
        [orphan] = recorded(tmp_path)
        os.kill(orphan, signal.SIGKILL)
        assert all_end([orphan])
        assert len(job.sweep()) == 1


def test_a_sweep_spares_other_jobs_other_runs_and_the_callers_own_children(tmp_path):
    def start(supervisor, name):
        (tmp_path / name).mkdir()
        job = supervisor.start(bash(LEFTOVERS["setsid env -i"][0]), phase=name, cwd=tmp_path / name)
        job.wait()
        return job, recorded(tmp_path / name)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as own, Supervisor() as one, Supervisor() as other:
        with ThreadPoolExecutor() as pool:
            (driver, a), (_, b), (_, c) = pool.map(start, (one, one, other), ("driver", "server", "other"))
        assert [process.pid for process in driver.sweep()] == a
        assert existing(a + b + c) == b + c
        assert {(r.pid, r.phase) for r in one.close().reaped} == {(*a, "driver"), (*b, "server")}
        assert existing(a + b + c) == c
        assert own.poll() is None


def test_a_kernel_without_children_files_gives_the_same_tree(monkeypatch, tmp_path):
    with Supervisor() as supervisor:
        job = supervisor.start(bash("sleep 60 & echo $! >pids; wait"), phase="driver", cwd=tmp_path)
        [child] = recorded(tmp_path)
        assert wait_until(lambda: tree.descendants([job.pid]) == {child: job.pid}, 10)
        monkeypatch.setattr(tree, "_KERNEL_LISTS_CHILDREN", False)
        assert tree.descendants([job.pid]) == {child: job.pid}
