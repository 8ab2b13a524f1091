"""Progress where there is no terminal."""

import re

from proberlib.report import progress
from proberlib.waiting import wait_until


def test_a_long_step_is_announced_again_and_again_as_a_comment(monkeypatch, capfd):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.001)
    said = []

    def names_it_twice():
        captured = capfd.readouterr()
        assert captured.out == ""
        said.append(captured.err)
        return len(re.findall(r"(?m)^# 1 of 2 done after \d+ s; running b ok 1$", "".join(said))) >= 2

    with progress.Progress(2) as shown:
        shown.started("a")
        shown.finished("a")
        shown.started("b\nok 1")
        assert wait_until(names_it_twice, 60)


def test_a_short_run_says_nothing(capfd):
    with progress.Progress(1) as shown:
        shown.started("a")
        shown.finished("a")
    assert capfd.readouterr() == ("", "")
