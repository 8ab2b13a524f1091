import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from tests import support


@pytest.fixture
def on_terminal(tmp_path):
    """What a terminal on stderr receives from a suite of two."""
    for name in ("[bold]first", "second"):
        support.write_scenario(tmp_path / "suite" / name, {"driver.sh": "echo 1..1; echo ok 1"})

    def watch(stdout, term="xterm"):
        ours, theirs = pty.openpty()
        command = [support.SCRIPTS / "proberlib", "run", "suite"]
        env = {"PATH": os.environ["PATH"], "PROBER_NGINX": str(support.NGINX), "TERM": term}
        shown = b""
        with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=stdout, stderr=theirs) as running:
            os.close(theirs)
            with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
                while data := terminal.read(4096):
                    shown += data
        assert running.returncode == 0
        return shown.decode()

    return watch


def test_a_terminal_shows_progress_and_the_tap_stays_clean(on_terminal, tmp_path):
    with (tmp_path / "tap").open("w") as tap:
        shown = on_terminal(tap)
    assert re.search("1/2.*second", shown)
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l"), "the cursor is back"
    assert "\x1b" not in (tmp_path / "tap").read_text()
    assert "ok 1 - [bold]first\n" in (tmp_path / "tap").read_text()


@pytest.mark.weekly
def test_nothing_is_drawn_beside_a_pipe_or_on_a_dumb_terminal(on_terminal):
    assert on_terminal(subprocess.PIPE) == on_terminal(subprocess.DEVNULL, term="dumb") == ""
