"""The mechanisms that need no cgroup. The cgroup's tests are in tests/guest."""

import shutil
import subprocess
import sys

import pytest

from proberlib import ProberError, run_bounded
from proberlib.process.bounded import describe_mechanism
from proberlib.process.launcher import RunEnded
from proberlib.process.limits import Limits
from proberlib.process.resident import choice
from proberlib.process.supervisor import Supervisor
from tests.process.trees import MIB, allocator, allocators, bash, existing, python


def watched(argv, size="64M", mechanism="watchdog"):
    return run_bounded(argv, max_memory=size, memory_mechanism=mechanism, timeout=60)


def test_the_watchdog_kills_an_allocator_and_says_so():
    done = watched(allocator(hold_s=30))
    assert (done.status, done.signal, done.out_of_memory) == ("failed", "SIGKILL", True)
    assert done.memory.peak > done.memory.limit == 64 * MIB
    assert done.memory.oom_kill is None
    assert "by the watchdog alone" in done.mechanism_note


def test_a_command_under_the_limit_passes_with_its_peak():
    with Supervisor(Limits(max_memory=64 * MIB, mechanism="watchdog")) as supervisor:
        code = "import os, signal; kept = b'x' * (30 << 20); os.fork() or signal.pause()"
        assert supervisor.start(python(code), phase="test").wait() == 0
        assert supervisor.ended_early is None
    memory = supervisor.close().memory
    assert 30 * MIB < memory.peak < 45 * MIB
    assert memory.exceeded is False


def test_rlimit_refuses_the_allocation_which_is_no_evidence():
    done = watched(allocator(), mechanism="rlimit")
    assert (done.status, done.exit_code, done.out_of_memory) == ("failed", 1, False)
    assert "MemoryError" in done.stderr


def test_children_that_each_pass_rlimit_are_stopped_together():
    done = watched(allocators(8, 30), "100M", "rlimit")
    assert (done.returncode, done.out_of_memory, done.memory.mechanism) == (-9, True, "rlimit")
    assert "MemoryError" not in done.stderr
    assert len(done.reaped) > 3
    assert existing(process.pid for process in done.reaped) == []


def test_jobs_share_one_limit_and_its_breach_ends_the_run():
    with Supervisor(Limits(max_memory=64 * MIB, mechanism="watchdog", grace=600)) as supervisor:
        deaf = ["sh", "-c", "trap '' TERM; exec \"$@\"", "sh", *allocator(35, hold_s=30)]
        jobs = [supervisor.start(deaf, phase=phase) for phase in ("server", "driver")]
        assert [job.wait() for job in jobs] == [-9, -9]
        assert supervisor.ended_early == "memory"
        with pytest.raises(RunEnded, match="memory"):
            supervisor.start(["true"], phase="test")


FORKS = """
import os, time
kept = bytearray(b"x") * (40 << 20)
for _ in range(5):
    if not os.fork():
        {child}
        os._exit(0)
for _ in range(5):
    os.wait()
"""


def test_shared_pages_count_once():
    done = watched(python(FORKS.format(child="time.sleep(0.3)")))
    assert done.status == "passed", done.line()


def test_shared_pages_that_are_written_to_count_again():
    child = "time.sleep(0.1); kept[::4096] = bytes(len(kept) // 4096); time.sleep(30)"
    assert watched(python(FORKS.format(child=child))).out_of_memory


def test_a_large_process_that_keeps_spawning_is_not_counted_twice():
    code = """
import os
kept = b"x" * (45 << 20)
for _ in range(150):
    os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)
    os.waitpid(os.fork() or os.execv("/bin/true", ["true"]), 0)
"""
    done = watched(python(code))
    assert done.status == "passed", done.line()


@pytest.mark.parametrize("mechanism", ["auto", "rlimit", "watchdog"])
def test_a_plain_sigkill_is_not_out_of_memory(mechanism):
    done = watched(bash("kill -KILL $$"), mechanism=mechanism)
    assert (done.signal, done.out_of_memory) == ("SIGKILL", False)


def test_a_sanitized_program_is_spared_rlimit(tmp_path):
    build = [shutil.which("cc") or "false", "-fsanitize=address", "-xc", "-", "-o", tmp_path / "asan"]
    if subprocess.run(build, input=b"int main(void) { return 0; }").returncode:
        pytest.skip("needs a C compiler with AddressSanitizer")
    done = run_bounded(["./asan"], cwd=tmp_path, max_memory="256M", env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert done.status == "passed", done.stderr
    assert done.memory.mechanism != "rlimit"
    with pytest.raises(ProberError, match="--memory-mechanism watchdog"):
        watched([tmp_path / "asan"], "256M", "rlimit")
    hidden = watched(["env", tmp_path / "asan"], "256M", "rlimit")
    assert hidden.status == "failed", "the control: RLIMIT_AS stops it at start"


def test_macos_gets_the_watchdog_alone_with_a_warning(monkeypatch):
    def no_cgroup(*_):
        raise choice.NoCgroup("none")

    monkeypatch.setattr(choice.Cgroup, "create", no_cgroup)
    assert choice.choose(64 * MIB, "auto", False, False).name == "rlimit"
    monkeypatch.setattr(sys, "platform", "darwin")
    chosen = choice.choose(64 * MIB, "auto", False, False)
    assert chosen.name == "watchdog"
    assert "warning: macOS ignores RLIMIT_AS" in chosen.note


def test_a_hard_limit_below_the_request_fails_first_and_names_the_cure(tmp_path):
    inner = [sys.executable, "-m", "proberlib", "bound", "--max-memory=1G", "--memory-mechanism=rlimit"]
    done = watched([*inner, "touch", tmp_path / "ran"], "512M", "rlimit")
    assert done.exit_code == 125
    assert "the hard RLIMIT_AS is 512 MiB" in done.stderr and "ulimit -Hv" in done.stderr
    assert not (tmp_path / "ran").exists()


def test_the_advice_matches_what_a_run_gets():
    advice = describe_mechanism()
    assert advice.mechanism in advice.note.lower()
    assert (advice.cure is None) == (advice.mechanism == "cgroup")
