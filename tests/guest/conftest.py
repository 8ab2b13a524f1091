"""These tests change cgroups, swap and sysctls, so they run only in the guest of ci/test-guest."""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import support
from tests.guest.cgroups import ROOT, USER, remove

_numbers = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def _guest():
    if "proberlib_guest=1" not in Path("/proc/cmdline").read_text().split():
        pytest.skip("needs the real cgroup v2 and Yama of ci/test-guest")
    (ROOT / "cgroup.subtree_control").write_text("+memory +pids")
    # The interpreter may live under a private home. This changes only the guest's layer over it.
    for path in support.ROOT, Path(sys.executable).resolve():
        for folder in path, *path.parents:
            if not folder.stat().st_mode & 0o001:
                folder.chmod(folder.stat().st_mode | 0o005)


@pytest.fixture
def cgroup():
    """An empty cgroup that has the memory controller and has not enabled it for children."""
    path = ROOT / f"test-{next(_numbers)}"
    path.mkdir()
    yield path
    remove(path)


@pytest.fixture
def folder():
    """A working directory that the ordinary user can reach, which tmp_path is not."""
    with tempfile.TemporaryDirectory() as name:
        os.chown(name, USER, USER)
        yield Path(name)


@pytest.fixture
def launch(folder):
    """launch(*arguments, inside=CGROUP, user=UID) starts `proberlib`; `wrap` goes before it."""
    started = []

    def start(*arguments, inside=ROOT, user=0, wrap=()):
        def enter():
            (inside / "cgroup.procs").write_text("0")
            os.setgroups([])
            os.setgid(user)
            os.setuid(user)

        argv = [*wrap, sys.executable, "-m", "proberlib", *map(str, arguments)]
        # Emulation is slow.
        env = {**os.environ, "PROBER_TIMEOUT_SCALE": "20", "HOME": str(folder)}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(argv, preexec_fn=enter, cwd=folder, env=env, **output))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def finish(folder):
    def finish(process):
        stdout, stderr = process.communicate(timeout=500)
        return support.Run(process.returncode, stdout, stderr, folder / "out")

    return finish
