"""Every way in boots from the same spec, and leaves nothing when it is killed."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import proberlib
from proberlib.server.boot import OwnServer
from proberlib.server.server import target_of
from proberlib.server.target import Target
from proberlib.settings import Settings
from proberlib.waiting import wait_until
from tests import support, users, warm
from tests.users import skip_without_namespaces

HUNT = ("hunt", "--op", "get", "--ops", "20", "--settle", "20")
GREETING = {"PROBER_LOCATION": 'return 201 "$greeting";', "PROBER_HTTP": "map $uri $greeting { default hi; }"}


@pytest.mark.weekly
def test_a_hunt_and_doctor_take_their_directives_from_variables():
    assert "201 x" in warm.proberlib(*HUNT, env=GREETING).stdout
    assert "GET / answers 201" in warm.proberlib("doctor", env=GREETING).stdout
    assert "204 x" in warm.proberlib(*HUNT, "--location", "return 204;", env=GREETING).stdout


def test_so_does_python_if_the_conf_has_a_place_for_them(serve):
    with proberlib.Server.start(env=GREETING) as server:
        assert server.get().body == b"hi"
    assert serve("@PROBER_LOCATION@", http="@PROBER_HTTP@", env=GREETING).get().body == b"hi"
    assert serve(env=GREETING).get().body == b"ok\n"


def test_a_hunt_loads_the_probe_module_unless_it_is_stale(tmp_path):
    module = shutil.copy(support.LEAKY, tmp_path)
    env = {**support.LEAKY_PROBE, "PROBER_MODULE": module, "PROBER_LOCATION": "leak alert;"}
    assert "planted alert" in warm.proberlib(*HUNT, env=env, cwd=tmp_path).stdout
    wrong = warm.proberlib(*HUNT, env={**env, "PROBER_DIRECTIVE": "no_such"}, cwd=tmp_path)
    assert (wrong.returncode, "defines PROBER_DIRECTIVE" in wrong.stderr) == (2, True)

    os.utime(module, (0, 0))
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "ngx_test_probe.c").touch()
    stale = warm.proberlib(*HUNT, env=env, cwd=tmp_path)
    assert (stale.returncode, "is stale" in stale.stderr) == (2, True)
    with pytest.raises(proberlib.ProberError, match="is stale"):
        proberlib.Server.start(env={**env, "PROBER_ROOT": str(tmp_path)})


def test_only_a_server_that_we_booted_is_our_own(serve):
    server = serve()
    assert isinstance(target_of(server), OwnServer)
    assert not isinstance(Target.at(server.host, server.port, Settings({})), OwnServer)


@pytest.mark.weekly
def test_verbose_shows_the_steps_on_stderr_alone(run):
    quiet, verbose = run("conn-delta"), run("-v", "conn-delta")
    assert quiet.stdout == verbose.stdout and "booting" not in quiet.stderr
    for step in ("booting nginx", "is ready on 127.0.0.1:", "request.rule", "stopping master"):
        assert step in verbose.stderr
    # Some builds need -e too.
    assert re.search(r"config test: .* -c conf/nginx\.conf( -e \S+)? -t", verbose.stderr)
    assert all(line.startswith("# ") for line in verbose.stderr.splitlines())


HOLD = "import proberlib; server = proberlib.Server.start(); input()"
LOCKS = 'mkdir -p "$PROBER_PREFIX/a/b"; chmod 0 "$PROBER_PREFIX/a/b" "$PROBER_PREFIX/a"; touch "$TMPDIR/../locked"'


@pytest.mark.parametrize("what", ["hunt", "python", "scenario"])
def test_sigkill_leaves_no_temporary_folder(public_folder, what):
    # A folder's mode does not stop root.
    python = users.as_nobody() if what == "scenario" and os.geteuid() == 0 else [sys.executable]
    scratch = public_folder / "scratch"
    scratch.mkdir()
    scratch.chmod(0o777)
    case = support.write_scenario(public_folder / "case", {"driver.sh": f"{LOCKS}; sleep 100"})
    argv, sign = {
        "hunt": (["-m", "proberlib", "hunt", "--location", "return 204;", "--ops", "9999999"], "scratch/*/logs/*.pid"),
        "python": (["-c", HOLD], "scratch/*/logs/*.pid"),
        "scenario": (["-m", "proberlib", "run", case], "locked"),
    }[what]
    env = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen([*python, *argv], env=env, cwd=public_folder, stdin=subprocess.PIPE) as process:
        began = wait_until(lambda: any(public_folder.glob(sign)), 60, interval=0.02)
        process.kill()
    assert began and wait_until(lambda: not any(scratch.iterdir()), 30, interval=0.02)


def test_a_server_that_is_never_stopped_goes_with_its_process(tmp_path):
    assert support.command(sys.executable, "-c", HOLD, env={"TMPDIR": str(tmp_path)}, input="\n").returncode == 0
    assert wait_until(lambda: not any(tmp_path.iterdir()), 30, interval=0.02)


def test_a_shared_supervisor_starts_no_server_in_the_network_that_we_have_left():
    skip_without_namespaces()
    script = """
import os, proberlib
from proberlib.process.isolation import isolate
from proberlib.server.boot import one_supervisor_for_all_boots
with one_supervisor_for_all_boots():
    assert isolate() is None
    with proberlib.Server.start() as server:
        assert os.path.samefile(f"/proc/{server.pid}/ns/net", "/proc/self/ns/net")
"""
    done = support.command(sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr
