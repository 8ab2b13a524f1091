"""Another program may remove its socket while a server is being confined."""

import socket

import pytest

from proberlib.process import kernel
from tests import support

PROGRAM = """
import os, sys
from proberlib.process.sandbox import mounts
from proberlib.process.sandbox.plan import Plan

own, folder, path = map(os.fsencode, sys.argv[1:])
copy_of = mounts._copy_of

def copy_and_remove(name):
    copy = copy_of(name)
    if name == path:
        os.unlink(path)
    return copy

mounts._copy_of = copy_and_remove
mounts.restrict(Plan(own=[own], layers=[folder, folder + b"/gone"], kept_sockets=[path]))
open(folder + b"/new", "w").close()
"""


@pytest.mark.skipif(not kernel.means().has_mounts, reason="this kernel gives no mount namespace")
def test_the_server_is_confined_all_the_same(tmp_path):
    own, folder = tmp_path / "own", tmp_path / "run"
    own.mkdir()
    folder.mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "s"))
        done = support.command("python", "-c", PROGRAM, own, folder, folder / "s")
    assert (done.returncode, done.stderr, list(folder.iterdir())) == (0, "", [])
