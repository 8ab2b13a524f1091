"""Ctrl-C can come between any two lines. Wherever it does, the caller must end, and leave nothing."""

import os
import subprocess
import sys

import pytest

from proberlib.waiting import wait_until
from tests.process.trees import all_end
from tests.support import weekly

# For each line that a run passes, a fork does that run and is interrupted there. Lines that are passed again are
# counted once for each function that they were called from.
CALLER = """
import os, re, signal, sys
from pathlib import Path
from proberlib.process.supervisor import Supervisor

def alone(folder):
    with Supervisor() as supervisor:
        use(supervisor, folder)

def in_parts(folder):
    with Supervisor(in_background=True) as supervisor, supervisor.part() as part:
        use(part, folder)

def use(supervisor, folder):
    supervisor.make_folder("made", folder)
    job = supervisor.start(["sleep", "600"], phase="test")
    print(job.pid, file=sys.stderr, flush=True)
    job.wait(0)

def run(work, folder, at_place):
    def trace(frame, event, _):
        if not re.search(sys.argv[3], f"{frame.f_code.co_filename} {frame.f_code.co_name}"):
            return None
        if event == "line":
            at_place(f"{frame.f_back.f_code.co_name}>{frame.f_code.co_name}:{frame.f_lineno}")
        return trace
    sys.settrace(trace)
    work(folder)
    sys.settrace(None)

work, folder = globals()[sys.argv[1]], Path(sys.argv[2])
places = []
run(work, folder, places.append)
for place in dict.fromkeys(places):
    def interrupt(reached):
        if reached == place:
            raise KeyboardInterrupt
    if (child := os.fork()) == 0:
        signal.alarm(10)
        try:
            run(work, folder, interrupt)
        except KeyboardInterrupt:
            os._exit(130)
        os._exit(0)
    print(place, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.parametrize(
    ("work", "functions"),
    [
        ("in_parts", r"(launcher|supervisor)\.py (make_folder|_request|part)"),
        weekly("in_parts", r"(launcher|supervisor|channel|job)\.py"),
        weekly("alone", r"(launcher|supervisor|channel|job)\.py"),
    ],
)
def test_a_caller_that_is_interrupted_at_any_line_ends_and_leaves_nothing(tmp_path, work, functions):
    done = subprocess.run([sys.executable, "-c", CALLER, work, tmp_path, functions], capture_output=True, text=True)
    statuses = dict(line.split() for line in done.stdout.splitlines())
    # A line that only some runs pass may be missed.
    assert {place: status for place, status in statuses.items() if status not in ("130", "0")} == {}, done.stderr
    assert list(statuses.values()).count("130") > 20
    assert all_end([int(pid) for pid in done.stderr.split()])
    assert wait_until(lambda: os.listdir(tmp_path) == [], 10)
