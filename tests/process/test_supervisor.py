import errno
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from proberlib.errors import ProberError, UsageError
from proberlib.process.launcher import CannotStart, RunEnded
from proberlib.process.limits import Limits
from proberlib.process.supervisor import Supervisor
from proberlib.waiting import wait_until
from tests.process.trees import MIB, all_end, bash, existing, recorded


@pytest.fixture
def supervisor():
    with Supervisor() as supervisor:
        yield supervisor


def output_of(supervisor, argv, **options):
    reader, writer = os.pipe()
    job = supervisor.start(argv, phase="test", stdout=writer, **options)
    os.close(writer)
    with open(reader, errors="surrogateescape") as output:
        text = output.read()
    assert job.wait() == 0
    return text


def test_the_pid_is_the_commands_and_the_caller_is_its_ancestor(supervisor):
    job = supervisor.start(["sleep", "60"], phase="test")
    assert psutil.Process(job.pid).cmdline() == ["sleep", "60"]
    assert psutil.Process() in psutil.Process(job.pid).parents()
    assert (job.wait(0), job.wait(0.01)) == (None, None)
    os.kill(job.pid, signal.SIGUSR1)
    assert job.wait() == job.wait(0) == -signal.SIGUSR1


def test_a_job_gets_exactly_its_environment_and_its_bytes(supervisor):
    assert output_of(supervisor, ["env"], env={"A": "\udcff"}) == "A=\udcff\n"
    assert output_of(supervisor, ["printf", "%s", "\udcfe"]) == "\udcfe"
    big = {f"V{number}": "x" * 100_000 for number in range(8)}
    assert len(output_of(supervisor, ["env"], env=big)) == 8 * 100_004


def test_a_job_inherits_no_signal_state_and_no_descriptor():
    before = signal.signal(signal.SIGQUIT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGCHLD])
    try:
        with Supervisor() as supervisor:
            masks = output_of(supervisor, ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"])
            descriptors = output_of(supervisor, ["ls", "/proc/self/fd"])
    finally:
        signal.signal(signal.SIGQUIT, before)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2, signal.SIGCHLD])
    assert masks.split()[1::2] == ["0" * 16] * 2
    assert descriptors.split() == ["0", "1", "2", "3"]


def test_the_directory_is_the_callers_current_one_unless_given(supervisor, tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path)
    assert output_of(supervisor, ["pwd", "-P"]) == f"{tmp_path}\n"
    assert output_of(supervisor, ["pwd", "-P"], cwd="sub") == f"{tmp_path}/sub\n"


def test_a_shells_limits_are_replayed_but_cannot_loosen_ours():
    unlimited = (resource.RLIM_INFINITY,) * 2
    rlimits = {resource.RLIMIT_NOFILE: (9, 40), resource.RLIMIT_AS: unlimited}
    with Supervisor(Limits(max_memory=100 * MIB, mechanism="rlimit")) as supervisor:
        argv = bash("ulimit -Sn; ulimit -Hn; ulimit -Hv; umask")
        assert output_of(supervisor, argv, rlimits=rlimits, umask=0o27).split() == ["9", "40", "102400", "0027"]
        assert output_of(supervisor, bash("ulimit -Sv"), rlimits={resource.RLIMIT_AS: (50 * MIB, -1)}) == "51200\n"


def test_a_program_is_found_by_the_jobs_path_and_needs_no_first_line(supervisor, tmp_path):
    (tmp_path / "tool").write_text("echo $1\n")
    with pytest.raises(CannotStart, match="cannot run tool: Permission denied"):
        supervisor.start(["tool"], phase="test", env={"PATH": str(tmp_path)})
    (tmp_path / "tool").chmod(0o755)
    assert output_of(supervisor, ["tool", "hi"], env={"PATH": f"/absent:{tmp_path}"}) == "hi\n"


@pytest.mark.parametrize(("argv", "cwd"), [(["no-such-program"], None), ([""], None), (["true"], "/absent")])
def test_what_is_missing_is_named(supervisor, argv, cwd):
    with pytest.raises(CannotStart, match=f"{cwd or argv[0]}: No such file") as caught:
        supervisor.start(argv, phase="test", cwd=cwd)
    assert caught.value.errno == errno.ENOENT
    assert supervisor.start(["true"], phase="test").wait() == 0


@pytest.mark.parametrize("argv", ["ls -l", [], ["a\0b"]])
def test_a_malformed_command_is_refused(supervisor, argv):
    with pytest.raises(UsageError):
        supervisor.start(argv, phase="test")


def test_abort_wakes_every_waiter_and_nothing_starts_after_it(supervisor):
    job = supervisor.start(["sleep", "60"], phase="test")
    assert supervisor.ended_early is None
    with ThreadPoolExecutor() as pool:
        waiters = [pool.submit(job.wait) for _ in range(3)]
        supervisor.abort()
        assert [waiter.result(30) for waiter in waiters] == [-signal.SIGTERM] * 3
    with pytest.raises(RunEnded, match="aborted"):
        supervisor.start(["true"], phase="test")
    assert not supervisor.close().timed_out
    assert supervisor.ended_early == "aborted"


def test_a_closed_run_refuses_work_and_gives_back_all_it_took():
    me = psutil.Process()
    before = me.num_fds(), me.children()
    with Supervisor() as supervisor:
        supervisor.start(["sleep", "60"], phase="test")
    supervisor.abort()
    with pytest.raises(RunEnded, match="closed"):
        supervisor.start(["true"], phase="test")
    assert supervisor.close() == supervisor.close()
    assert (me.num_fds(), me.children()) == before


def test_a_deadline_that_falls_in_the_last_sweep_is_no_timeout():
    with Supervisor(Limits(timeout=1, grace=1.1)) as supervisor:
        supervisor.start(bash("trap '' TERM; sleep 60 &"), phase="test").wait()
    assert supervisor.close().duration_s > 1
    assert not supervisor.close().timed_out


def test_a_run_outlives_the_thread_that_made_it():
    with ThreadPoolExecutor(1) as pool:
        supervisor = pool.submit(Supervisor).result()
    with supervisor:
        assert supervisor.start(["sleep", "0.1"], phase="test").wait() == 0


def test_a_killed_keeper_is_an_error_and_its_job_is_swept(supervisor):
    job = supervisor.start(["sleep", "60"], phase="test")
    psutil.Process(job.pid).parent().kill()
    with pytest.raises(ProberError, match="is lost"):
        job.wait()
    assert all_end([job.pid])
    assert [process.pid for process in supervisor.close().reaped] == [job.pid]


def test_a_killed_supervisor_still_has_its_jobs_swept(supervisor):
    job = supervisor.start(["sleep", "60"], phase="test")
    psutil.Process(job.pid).parents()[1].kill()
    assert job.wait() < 0
    assert supervisor.ended_early == "aborted"
    assert supervisor.close().warnings == ["the supervisor was killed"]


CALLER = """
import os, sys
from proberlib.process.supervisor import Supervisor
with Supervisor(foreground=sys.argv[1] == "foreground") as supervisor:
    supervisor.start(["sh", "-c", "setsid sh -c 'echo $$ >pids; exec sleep 60' &"], phase="test")
    if sys.argv[1] == "fork":
        os.fork()
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("manner", ["alone", "group", "foreground", "fork"])
def test_the_sweep_happens_when_the_caller_is_killed(manner, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", CALLER, manner], cwd=tmp_path, start_new_session=True, **pipes
    ) as caller:
        caller.stdout.readline()
        pids = recorded(tmp_path)
        helpers = psutil.Process(*pids).parents()
        helpers = helpers[: helpers.index(psutil.Process(caller.pid))]
        assert existing(pids)
        (os.kill if manner in ("alone", "fork") else os.killpg)(caller.pid, signal.SIGKILL)
        assert all_end(pids)
        assert wait_until(lambda: all(map(has_exited, helpers)), 30)


def has_exited(process):
    """A container's first process may never reap it."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_supervisor_starts_without_heavy_imports_or_the_callers_preloads(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    with Supervisor() as supervisor:
        process = psutil.Process(supervisor.start(["sleep", "60"], phase="test").pid).parents()[1]
        assert "LD_PRELOAD" not in process.environ()
        assert not [mapping.path for mapping in process.memory_maps() if "psutil" in mapping.path]


def test_a_part_takes_its_own_processes_and_folders_with_it_and_no_others(tmp_path):
    def start_in(part):
        folder = part.make_folder("part", tmp_path)
        part.start(["sh", "-c", "setsid sleep 60 & echo $! >new; mv new pid; wait"], phase="test", cwd=folder)
        assert wait_until((folder / "pid").exists, 10)
        return folder, int((folder / "pid").read_text())

    with Supervisor(in_background=True) as whole, whole.part() as outer:
        kept_folder, kept = start_in(outer)
        with whole.part() as inner:
            folder, escaped = start_in(inner)
        assert (psutil.pid_exists(escaped), folder.exists()) == (False, False)
        assert (psutil.pid_exists(kept), kept_folder.exists()) == (True, True)
    assert (psutil.pid_exists(kept), list(tmp_path.iterdir())) == (False, [])


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_the_name_of_a_folder_that_went_with_its_part_is_left_to_whoever_takes_it(tmp_path, ending):
    code = f"""
import os, pathlib, sys
from proberlib.process.supervisor import Supervisor
with Supervisor() as whole:
    whole.make_folder("whole", pathlib.Path(sys.argv[1]))
    with whole.part() as part:
        folder = part.make_folder("part", pathlib.Path(sys.argv[1]))
    folder.mkdir()
    {ending}
"""
    # The supervisor holds stderr too, so this waits for its end.
    done = subprocess.run([sys.executable, "-c", code, tmp_path], stderr=subprocess.PIPE)
    assert (done.stderr, [folder.stem for folder in tmp_path.iterdir()]) == (b"", ["part"])


def test_a_link_in_the_place_of_a_folder_is_not_followed(tmp_path):
    (tmp_path / "other" / "inner").mkdir(parents=True)
    (tmp_path / "other" / "inner").chmod(0o755)
    with Supervisor() as supervisor:
        folder = supervisor.make_folder("ours", tmp_path)
        folder.rmdir()
        folder.symlink_to(tmp_path / "other")
    assert (tmp_path / "other" / "inner").stat().st_mode & 0o777 == 0o755


def test_a_part_says_that_the_run_has_ended_once_the_supervisor_is_killed(tmp_path):
    with pytest.raises(RunEnded), Supervisor() as whole, whole.part() as part:
        part.make_folder("part", tmp_path)
        whole._process.kill()
        whole._process.wait()
        part.start(["true"], phase="test")
    assert list(tmp_path.iterdir()) == []


def test_a_supervisor_that_started_in_the_background_may_go_unused():
    with Supervisor(in_background=True) as unused:
        assert unused.close().warnings == []
