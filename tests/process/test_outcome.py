import json
import signal

import pytest

from proberlib.process.outcome import Ending, MemoryReport, ProcessOutcome, Reaped, summarize, write_outcomes
from tests.process.trees import MIB

KILLED = MemoryReport(256 * MIB, "cgroup", peak=256 * MIB, exceeded=True, oom_kill=1)
SLEEP = Reaped(41, "sleep 300", "SIGTERM", "driver")
GREEDY = ProcessOutcome.of("greedy", 1, Ending(False, KILLED, [SLEEP], 0.9), log="logs/greedy.log")


def test_the_file_has_the_documented_keys_and_leaves_out_what_was_not_measured(tmp_path):
    quick = ProcessOutcome.of("quick", 0, Ending(memory=MemoryReport(MIB, "watchdog", exceeded=False)))
    write_outcomes(tmp_path / "outcomes.json", [GREEDY, quick])
    assert json.loads((tmp_path / "outcomes.json").read_text()) == json.loads("""
    {"version": 1,
     "outcomes": [
      {"name": "greedy", "status": "failed", "exit_code": 1, "signal": "SIGKILL", "duration_s": 0.9,
       "memory": {"limit": 268435456, "mechanism": "cgroup", "peak": 268435456, "exceeded": true, "oom_kill": 1},
       "reaped": [{"pid": 41, "command": "sleep 300", "signal": "SIGTERM"}], "log": "logs/greedy.log"},
      {"name": "quick", "status": "passed", "exit_code": 0, "duration_s": 0,
       "memory": {"limit": 1048576, "mechanism": "watchdog", "exceeded": false}, "reaped": []}],
     "summary": {"passed": 1, "failed": 1, "skipped": 0, "timeout": 0, "out_of_memory": 1}}""")


def test_a_reader_of_the_old_file_is_not_disturbed(tmp_path):
    path = tmp_path / "outcomes.json"
    write_outcomes(path, [])
    with path.open() as reader:
        write_outcomes(path, [GREEDY])
        assert json.load(reader)["outcomes"] == []
    assert list(tmp_path.iterdir()) == [path]


def test_the_line_says_why():
    assert GREEDY.line() == (
        "greedy: failed after 0.90 s; exit code 1; killed by SIGKILL; "
        "out of memory: peak 256 MiB, limit 256 MiB (cgroup), oom_kill 1; reaped sleep 300 (pid 41, SIGTERM)"
    )


def test_the_line_stays_one_short_line_of_text():
    line = ProcessOutcome.of("x", 0, Ending(reaped=[Reaped(1, "a\nok 1\x1b[2J", "SIGTERM", "driver")] * 50)).line()
    assert line.isprintable()
    assert line.endswith("and 45 more")


@pytest.mark.parametrize("memory", [None, KILLED])
@pytest.mark.parametrize(
    ("returncode", "timed_out", "skipped", "status"),
    [
        (0, False, False, "passed"),
        (-9, False, False, "failed"),
        (None, False, False, "failed"),
        (0, False, True, "skipped"),
        (0, True, True, "timeout"),
    ],
)
def test_the_status_is_decided_as_without_a_limit(returncode, timed_out, skipped, status, memory):
    outcome = ProcessOutcome.of("x", returncode, Ending(timed_out, memory), skipped=skipped)
    assert outcome.status == status
    assert summarize([outcome])["out_of_memory"] == (status == "failed" and memory is KILLED)


def test_a_peak_at_the_limit_is_no_evidence():
    full = MemoryReport(MIB, "cgroup", peak=MIB, exceeded=False, oom_kill=0)
    assert "out of memory" not in ProcessOutcome.of("x", -9, Ending(memory=full)).line()


def test_a_signal_without_a_name_gets_one():
    assert ProcessOutcome.of("x", -signal.SIGRTMIN - 2, Ending()).signal == "SIGRTMIN+2"
