"""No command ends with a traceback, or with a status that reads as a verdict when there is none."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from proberlib.cli import temp_folder
from proberlib.errors import ProberError
from tests import support


def while_importing(module, planted, *words, env=None):
    """Runs `proberlib WORDS`, with a line of Python that runs as the module is about to be imported."""
    program = f"""
import os, sys
class Finder:
    def find_spec(name, *_):
        if name == {module!r}: {planted}
sys.meta_path.insert(0, Finder)
from proberlib.cli.main import main
sys.exit(main())"""
    return support.command(sys.executable, "-c", program, *words, env=env)


@pytest.mark.parametrize(("command", "status"), [("hunt", 2), ("watch", 2), ("bound", 125), ("doctor", 1)])
def test_a_bug_of_ours_is_one_line_and_no_verdict(command, status):
    done = while_importing(f"proberlib.cli.{command}", r"raise TypeError('a\nb')", command)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1)
    assert "internal error in proberlib.cli.main" in done.stderr and done.stderr.endswith("TypeError: a b\n")


def test_verbose_shows_the_traceback():
    done = while_importing("proberlib.cli.hunt", "1 / 0", "hunt", "-v")
    assert (done.returncode, "Traceback" in done.stderr) == (2, True)


def test_too_few_descriptors_name_the_cure():
    done = while_importing("proberlib.cli.hunt", "raise OSError(24, os.strerror(24))", "hunt")
    assert (done.returncode, "ulimit -n" in done.stderr) == (2, True)


@pytest.mark.parametrize(("module", "status"), [("argparse", -signal.SIGINT), ("proberlib.hunting", 130)])
def test_ctrl_c_during_the_imports_is_silent(module, status):
    done = while_importing(module, "os.kill(os.getpid(), 2)", "hunt")
    assert (done.returncode, done.stderr) == (status, "")


def test_ctrl_c_during_a_launchers_set_up_is_silent_and_ends_it(tmp_path):
    for name in ("bin/proberlib", "ci/lib.sh"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(support.ROOT / name, tmp_path / name)
    (tmp_path / "ci/setup").write_text(f"#!{sys.executable}\nimport time\nprint(flush=True)\ntime.sleep(60)")
    (tmp_path / "ci/setup").chmod(0o755)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([tmp_path / "bin/proberlib"], start_new_session=True, **pipes) as launcher:
        launcher.stdout.readline()
        os.killpg(launcher.pid, signal.SIGINT)
        # The pipes close only once the set-up has ended too.
        assert (launcher.communicate(timeout=30), launcher.returncode) == ((b"", b""), -signal.SIGINT)


def test_names_that_stdout_cannot_encode_and_files_on_both_sides_of_a_flag(run, tmp_path):
    for name in ("a", "日本"):
        support.write_scenario(tmp_path / name, {"driver.sh": "echo ok"})
    done = run("a", "--jobs", "2", "日本", env={"PYTHONIOENCODING": "latin-1"})
    assert (done.returncode, "ok 2 - \\u65e5\\u672c\n" in done.stdout) == (0, True), done


@pytest.mark.parametrize(("blocks", "inodes", "lack"), [(3, 9, "only 12 KiB free"), (9999, 0, "no free inodes")])
def test_a_full_temporary_folder_is_refused(monkeypatch, blocks, inodes, lack):
    disk = os.statvfs_result((4096, 4096, 9999, blocks, blocks, 9, inodes, inodes, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    with pytest.raises(ProberError, match=f"{lack}; make room there, or set TMPDIR"):
        temp_folder.run_with_room("hunt", lambda: 0)


@pytest.mark.parametrize(("name", "status", "is_blamed"), [("a$b", 2, True), ("a$b", 0, False), ("a b", 2, False)])
def test_a_dollar_in_the_temporary_folder_is_named_after_a_failure(
    monkeypatch, capsys, tmp_path, name, status, is_blamed
):
    (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / name))
    assert temp_folder.run_with_room("hunt", lambda: status) == status
    assert ("set TMPDIR" in capsys.readouterr().err) == is_blamed
