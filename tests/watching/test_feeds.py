"""The files that a watch keeps up to date: --jsonl and --prometheus."""

import json
import os
import resource
import signal
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

import proberlib
from proberlib.errors import UsageError
from proberlib.verdict.decide import Policy, decide
from proberlib.verdict.findings import Key, Label
from proberlib.verdict.observations import Observation, Run, TrendRow, Watched
from proberlib.waiting import wait_until
from proberlib.watching.feeds import JsonLines, PrometheusFile, open_feeds
from tests import support
from tests.watching.cases import DEADLINE, Case, found, repeating, start, watch_until

ODD_GAUGE = 'zones.a"b\\c\nd'
ROWS = [TrendRow(Key("worker", ODD_GAUGE), "flat", 64, None)]
REPORT = decide(Run([Observation(Label("watch"))], watched=Watched(7, 0, ROWS, None)), Policy())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def metrics(path):
    """By name and the values of all labels but the master's."""
    values = {}
    for family in text_string_to_metric_families(path.read_text()):
        for name, labels, value, *_ in family.samples:
            others = (text for label, text in sorted(labels.items()) if label != "master")
            values[(name.removeprefix("proberlib_watch_"), *others)] = value
    return values


def test_both_files_hold_the_verdict_so_far_while_the_watch_runs(tmp_path):
    log, exported, verdicts = tmp_path / "logs" / "w.jsonl", tmp_path / "w.prom", []

    def compare(report):
        verdicts.append(report.verdict)
        assert [line["verdict"] for line in lines(log)] == verdicts
        assert (metrics(exported)["verdict", report.verdict], metrics(exported)[("running",)]) == (1, 1)
        return "fds" in found(report)

    server = start(Case("leak file path=/etc/passwd every=4;"), tmp_path, main="worker_rlimit_nofile 16000;")
    with server, repeating(server.get):
        worker = server.snapshot("pid").workers[0].pid
        report = watch_until(server, compare, jsonl=log, prometheus=str(exported))
    *earlier, last = lines(log)
    assert (verdicts[0], verdicts[-1]) == ("inconclusive", "leak")
    assert (last["final"], any(line["final"] for line in earlier)) == (True, False)
    assert (last["verdict"], last["ops"]) == ("leak", report.run.observations[0].ops)
    assert (last["findings"][0]["gauge"], last["findings"][0]["limit"]) == ("fds", 16000)
    documented = json.loads(support.examples("docs/formats.md", "jsonl")[0])
    assert list(last) == list(documented)
    assert all(list(last[key][0]) == list(documented[key][0]) for key in ("readings", "gauges", "findings"))
    [reading] = [one for one in last["readings"] if one["pid"] == worker]
    [row] = [one for one in last["gauges"] if (one["process"], one["gauge"]) == ("worker", "fds")]
    assert reading["gauges"]["fds"] >= row["floor"] > 10

    values = metrics(exported)
    assert [values["verdict", name] for name in ("clean", "leak", "inconclusive")] == [0, 1, 0]
    assert (values[("running",)], values[("requests_total",)]) == (0, last["ops"])
    assert (values["floor", "fds", "worker"], values["trend", "fds", "worker", "growing"]) == (row["floor"], 1)
    assert values["growth_per_second", "fds", "worker"] == row["per_second"] > 0
    assert values["seconds_to_limit", "fds", "worker"] == last["findings"][0]["seconds_to_limit"]


def test_the_command_ends_both_files_when_it_is_stopped(tmp_path):
    (folder := tmp_path / "out").mkdir()
    flags = ["--jsonl", folder / "w.jsonl", "--prometheus", folder / "w.prom"]
    with start(Case(support.OK), tmp_path) as server:
        argv = [support.SCRIPTS / "proberlib", "watch", str(server.pid), *flags]
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as running:
            try:
                assert wait_until((folder / "w.prom").exists, DEADLINE)
            finally:
                running.send_signal(signal.SIGTERM)
    assert (running.returncode, sorted(os.listdir(folder))) == (2, ["w.jsonl", "w.prom"])
    assert (lines(folder / "w.jsonl")[-1]["final"], metrics(folder / "w.prom")[("running",)]) == (True, 0)


def test_the_command_ends_when_the_reader_of_its_lines_has_left(tmp_path):
    with start(Case(support.OK), tmp_path) as server:
        argv = [support.SCRIPTS / "proberlib", "watch", str(server.pid), "--jsonl", "/dev/stdout"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as running:
            try:
                assert json.loads(running.stdout.readline())["watch"] == server.pid
                running.stdout.close()
                running.wait(DEADLINE)
            finally:
                running.kill()
            assert b"Traceback" not in running.stderr.read()


def test_a_file_that_cannot_be_written_any_more_does_not_end_the_watch(tmp_path):
    log, reports = tmp_path / "w.jsonl", []

    def spoil_the_file(report):
        reports.append(report)
        if log.is_file():
            log.unlink()
            log.mkdir()
        return len(reports) == 3

    with start(Case(support.OK), tmp_path) as server:
        report = watch_until(server, spoil_the_file, jsonl=log)
    assert (len(reports), report.run.remarks[-1]) == (3, f"Could not always write {log}: Is a directory.")


def test_lines_are_added_to_an_earlier_log_and_follow_its_rotation(tmp_path):
    path = tmp_path / "w.jsonl"
    JsonLines(path).write(REPORT, [], is_final=True)
    (feed := JsonLines(path)).write(REPORT, [], is_final=False)
    path.rename(tmp_path / "old")
    feed.write(REPORT, [], is_final=True)
    assert [[line["final"] for line in lines(one)] for one in (tmp_path / "old", path)] == [[True, False], [True]]
    assert lines(path)[0]["gauges"][0]["gauge"] == ODD_GAUGE


def test_a_line_that_does_not_fit_is_taken_back(tmp_path):
    (feed := JsonLines(tmp_path / "w.jsonl")).write(REPORT, [], is_final=False)
    before, limits = feed.path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 10, limits[1]))
    try:
        with pytest.raises(OSError, match="no room for a whole line"):
            feed.write(REPORT, [], is_final=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert feed.path.read_bytes() == before


def test_half_a_line_from_a_power_cut_does_not_spoil_the_next(tmp_path):
    (path := tmp_path / "w.jsonl").write_text('{"version": 1, "watch": 7, "ti')
    JsonLines(path).write(REPORT, [], is_final=False)
    assert json.loads(path.read_text().splitlines()[1])["watch"] == 7


def test_a_reader_of_the_metrics_keeps_a_whole_file_and_a_link_stays_one(tmp_path):
    (link := tmp_path / "link").symlink_to("w.prom")
    PrometheusFile(link).write(REPORT, [], is_final=False)
    with open(link) as reader:
        PrometheusFile(link).write(REPORT, [], is_final=True)
        assert 'proberlib_watch_running{master="7"} 1.0\n' in reader.read()
    assert (link.is_symlink(), metrics(link)[("running",)], metrics(link)["floor", ODD_GAUGE, "worker"]) == (1, 0, 64)


@pytest.mark.parametrize("flag", ["jsonl", "prometheus"])
def test_a_file_of_the_users_own_is_refused_and_left_as_it_is(tmp_path, flag):
    (path := tmp_path / "mine").write_text("events {}\n")
    with start(Case(support.OK), tmp_path) as server, pytest.raises(UsageError, match="will not change"):
        proberlib.watch(server.pid, 1, **{flag: path})
    assert path.read_text() == "events {}\n"


def test_paths_that_cannot_serve_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    for jsonl, prometheus, message in [
        (tmp_path, None, "name a file in a folder"),
        (tmp_path / "file" / "below", None, "cannot write to"),
        (None, tmp_path / "pipe", "must be an ordinary file"),
        (tmp_path / "same", tmp_path / "same", "both name"),
    ]:
        with pytest.raises(UsageError, match=message):
            open_feeds(jsonl, prometheus)
    done = support.command("proberlib", "watch", os.getpid(), "--jsonl", "a", "--json", "a", cwd=tmp_path)
    assert (done.returncode, "--jsonl and --json both name a" in done.stderr) == (2, True)
