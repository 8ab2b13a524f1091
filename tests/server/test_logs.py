"""The gates, on the corners of each log format. tests/scenario/test_valgrind.py has the real tools write them."""

import re

import pytest

from proberlib.server.logs import log_gate, sanitizer_gate, valgrind_gate

BANNER = "==PID== Memcheck, a memory error detector\n==PID== \n"
INVALID_READ = """\
==PID== Thread 2:
==PID== Invalid read of size 8
==PID==    at 0x1PID: foo_handler (foo.c:12)
==PID== 
"""  # noqa: W291
OPEN_DESCRIPTOR = "==PID== Open file descriptor 4: /dev/null\n==PID==    at 0x1: open (open64.c:41)\n==PID== \n"


def valgrind_log(folder, pid, body, errors):
    summary = "" if errors is None else f"==PID== ERROR SUMMARY: {errors} errors from {errors} contexts\n"
    (folder / f"valgrind.{pid}").write_text((BANNER + body + summary).replace("PID", str(pid)))


def test_a_fault_of_many_workers_is_shown_once_without_their_descriptors(tmp_path):
    for pid in (11, 12):
        valgrind_log(tmp_path, pid, INVALID_READ + OPEN_DESCRIPTOR, 1)
    gate = valgrind_gate(tmp_path)
    assert gate.failure == "valgrind reported errors: Invalid read of size 8, at foo_handler (foo.c:12)"
    assert re.findall("Invalid|Open|SUMMARY", "\n".join(gate.lines)) == ["Invalid", "SUMMARY", "SUMMARY"]


def test_an_error_convicts_a_process_that_never_wrote_its_summary(tmp_path):
    valgrind_log(tmp_path, 11, INVALID_READ, None)
    assert "Invalid read" in valgrind_gate(tmp_path).failure


def test_a_summary_is_demanded_only_when_required(tmp_path):
    assert [valgrind_gate(tmp_path, required=r).failure for r in (False, True)] == [None, "valgrind wrote no log"]
    valgrind_log(tmp_path, 11, OPEN_DESCRIPTOR, 0)
    assert valgrind_gate(tmp_path, required=True) == (None, [])
    valgrind_log(tmp_path, 12, "", None)
    assert valgrind_gate(tmp_path).failure is None
    assert "valgrind.12 has no summary" in valgrind_gate(tmp_path, required=True).lines[1]


def test_the_command_line_in_the_banner_is_no_finding(tmp_path):
    valgrind_log(tmp_path, 11, "==PID== Command: /src/fix-uninitialised/objs/nginx\n==PID== \n", 0)
    assert valgrind_gate(tmp_path, required=True).failure is None


@pytest.mark.parametrize(("level", "fails"), [("error", False), ("crit", True), ("alert", True), ("emerg", True)])
def test_the_log_gate_by_level(tmp_path, level, fails):
    (tmp_path / "error.log").write_bytes(f"[{level}] odd ".encode() + b"\xff\0\n")
    assert bool(log_gate(tmp_path, lambda _: False).failure) == fails


def test_excused_lines_are_shown_and_a_flood_is_counted(tmp_path):
    (tmp_path / "error.log").write_text("[crit] known\n" + "[alert] new\n" * 1000)
    lines = log_gate(tmp_path, lambda line: "known" in line).lines
    assert lines[:2] == ["excused in the error log:", "  [crit] known"]
    assert (len(lines), lines[-1]) == (24, "  and 980 more")


def test_a_missing_error_log_fails(tmp_path):
    assert log_gate(tmp_path, lambda _: True).failure == "the error log is missing"


@pytest.mark.parametrize("name", ["error.log", "server.err"])
def test_the_sanitizer_gate_reads_both_logs(tmp_path, name):
    assert sanitizer_gate(tmp_path).failure is None
    (tmp_path / name).write_text("foo.c:3:5: runtime error: signed integer overflow\n")
    assert "signed integer overflow" in sanitizer_gate(tmp_path).lines[1]
