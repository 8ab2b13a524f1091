"""No command ends with a traceback, or with a status that reads as a verdict when there is none."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from proberlib.cli import preconditions
from proberlib.errors import ProberError
from tests import support, users

LATIN_1 = os.fsdecode(b"caf\xe9")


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


def test_ctrl_c_in_a_finalizer_is_not_lost():
    """Python drops the exception there."""
    action = "type('Doomed', (), {'__del__': lambda _: os.kill(os.getpid(), 2)})()"
    done = while_importing("sh", action, "hunt", "--location", support.OK)
    assert (done.returncode, done.stderr) == (130, "")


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


def test_names_that_stdout_cannot_encode_and_files_on_both_sides_of_a_flag(tmp_path):
    for name in ("a", "日本"):
        support.write_scenario(tmp_path / name, {"driver.sh": "echo ok"})
    done = support.command(
        "proberlib", "run", "a", "--jobs", "2", "日本", env={"PYTHONIOENCODING": "latin-1"}, cwd=tmp_path
    )
    assert (done.returncode, "ok 2 - \\u65e5\\u672c\n" in done.stdout) == (0, True), done


@pytest.mark.weekly
def test_a_block_named_in_japanese_and_a_file_named_in_latin_1(tmp_path):
    users.skip_without_namespaces()
    block = "use Test::Nginx::Socket 'no_plan';\nrun_tests();\n__DATA__\n\n=== TEST 1: 日本\n"
    block += "--- config\nlocation /t { return 200; }\n--- request\nGET /t\n"
    for name in ("a.t", f"{LATIN_1}.t"):
        (tmp_path / name).write_bytes(block.encode())
    hunt = ("proberlib", "hunt", "a.t", "--ops", "20", "--op", "get")
    done = support.command(*hunt, cwd=tmp_path, env={"PYTHONIOENCODING": "latin-1"})
    assert (done.returncode, done.stderr, "TEST 1: \\u65e5\\u672c" in done.stdout) == (0, "", True), done.stdout
    done = support.command(*hunt, f"{LATIN_1}.t", "--html", f"{LATIN_1}.html", cwd=tmp_path)
    assert (done.returncode, done.stderr, "2 blocks" in done.stdout) == (0, "", True), done.stdout
    page = (tmp_path / f"{LATIN_1}.html").read_bytes().decode()
    assert "日本" in page and "caf\\udce9.t" in page

    (tmp_path / f"{LATIN_1}.t").write_bytes(block.replace("return 200", "leak file").encode())
    reports = [word for name in ("html", "json", "junit", "sarif") for word in (f"--{name}", name)]
    done = support.command(*hunt, f"{LATIN_1}.t", "--load", support.LEAKY, "--settle", "60", *reports, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "")
    assert (tmp_path / "html").read_text().count("block-caf%E9.t:5") == 2


@pytest.mark.parametrize("words", [("hunt", "--location", support.OK), ("run", "conn-delta")])
def test_a_low_descriptor_limit_is_refused_with_its_cure(words, tmp_path):
    limited = ("/bin/sh", "-c", 'ulimit -n 16; exec "$@"', "sh", support.SCRIPTS / "proberlib")
    done = support.command(*limited, *words, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "ulimit -n 1024" in done.stderr


@pytest.mark.weekly
def test_the_lowest_descriptor_limit_is_enough_for_a_hunt_and_for_any_number_of_jobs(tmp_path):
    for name in "abcdef":
        support.write_scenario(tmp_path / "t" / name, {"driver.sh": "echo ok"})
    limited = ("/bin/sh", "-c", 'ulimit -n 64; exec "$@"', "sh", support.SCRIPTS / "proberlib")
    done = support.command(*limited, "run", "t", "--jobs", "6", cwd=tmp_path)
    assert (done.returncode, "# 6 passed" in done.stdout) == (0, True), done.stdout + done.stderr
    done = support.command(*limited, "hunt", "--location", support.OK, "--op", "get", "--ops", "20", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", [LATIN_1, "a b;'\"#{$c\n"])
def test_a_scenario_runs_in_an_oddly_named_temporary_folder(run, tmp_path, name):
    (tmp_path / name).mkdir()
    done = run("conn-delta", env={"TMPDIR": str(tmp_path / name)})
    assert (done.returncode, "\nok 2 " in done.stdout) == (0, True), done


def test_a_missing_temporary_folder_is_no_failed_scenario(run, tmp_path):
    done = run("conn-delta", env={"TMPDIR": str(tmp_path / "absent")})
    assert (done.returncode, "absent does not exist; set TMPDIR" in done.stderr) == (2, True), done


def test_read_only_folders_name_their_cures(tmp_path):
    users.skip_without_namespaces()
    for name in ("bin/proberlib", "ci/lib.sh", "ci/setup", "setup.cfg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(support.ROOT / name, tmp_path / name)
    script = 'mount --bind -o ro "$0" "$0" && cd "$0" && exec "$@"'
    read_only = ("/usr/bin/env", "unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path)
    run = (support.SCRIPTS / "proberlib", "run", "conn-delta")
    for words, status, cure in [
        (("bin/proberlib", "doctor"), 125, "copy the checkout to a folder that you can write to"),
        (run, 2, "name another with --output"),
        (("env", f"TMPDIR={tmp_path}", *run), 2, "cannot be written to; set TMPDIR"),
    ]:
        done = support.command(*read_only, *words)
        assert (done.returncode, done.stderr.count("\n"), cure in done.stderr) == (status, 1, True), done.stderr


@pytest.mark.parametrize(("blocks", "inodes", "lack"), [(3, 9, "only 12 KiB free"), (9999, 0, "no free inodes")])
def test_a_full_temporary_folder_is_refused(monkeypatch, blocks, inodes, lack):
    disk = os.statvfs_result((4096, 4096, 9999, blocks, blocks, 9, inodes, inodes, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    with pytest.raises(ProberError, match=f"{lack}; set TMPDIR"):
        preconditions.run_checked("hunt", lambda: 0)


@pytest.mark.parametrize(("name", "status", "is_blamed"), [("a$b", 2, True), ("a$b", 0, False), ("a b", 2, False)])
def test_a_dollar_in_the_temporary_folder_is_named_after_a_failure(
    monkeypatch, capsys, tmp_path, name, status, is_blamed
):
    (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / name))
    assert preconditions.run_checked("hunt", lambda: status) == status
    assert ("set TMPDIR" in capsys.readouterr().err) == is_blamed
