"""Fixtures for running as users with fewer privileges than our own."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests import support

NOBODY = 65534
# A user namespace that maps no user can hold no further namespace.
WITHOUT_NAMESPACES = ["unshare", "--user"]


def as_nobody():
    """A command for a Python that an ordinary user can run, with our packages; the venv's may lie in root's home."""
    drop = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    paths = f"PYTHONPATH={support.ROOT}:{sysconfig.get_path('purelib')}"
    for python in sys.executable, "/usr/bin/python3":
        command = [*drop, "env", paths, python]
        if subprocess.run([*command, "-c", "import proberlib.cli.run"], capture_output=True, cwd="/").returncode == 0:
            return command
    pytest.skip("an ordinary user can run no Python that has our packages")


@pytest.fixture(params=["ourselves", "root-in-a-container", "ordinary-user"])
def python(request):
    """The command that runs Python as each kind of user."""
    if request.param == "ourselves":
        return [sys.executable]
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv")
    if request.param == "ordinary-user":
        return as_nobody()
    return ["setpriv", "--bounding-set=-sys_ptrace,-sys_admin", sys.executable]


@pytest.fixture
def public_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def skip_without_namespaces(python=(sys.executable,)):
    code = "import sys; from proberlib.process.isolation import isolate; sys.exit(isolate())"
    if (tried := support.command("/usr/bin/env", *python, "-c", code, cwd="/")).returncode:
        # Only if the system's own tool fails too, or a fault of ours would skip its own tests.
        by_tool = [*python[:-1], "unshare", "--map-root-user", "--net", "--mount", "true"]
        assert support.command("/usr/bin/env", *by_tool, cwd="/").returncode, tried.stderr
        pytest.skip(f"no private network here: {tried.stderr}")
