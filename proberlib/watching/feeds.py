"""The files that a watch keeps up to date while it runs: a log of JSON lines, and metrics for Prometheus."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, get_args

from proberlib.errors import UsageError
from proberlib.interruptions import interruptions_held
from proberlib.verdict.findings import Incident
from proberlib.verdict.report import Report, Verdict
from proberlib.watching.floors import State

if TYPE_CHECKING:
    from prometheus_client import Metric

_START_OF_A_LINE = b'{"version": 1, "watch": '
_PREFIX = "proberlib_watch_"
_START_OF_METRICS = f"# HELP {_PREFIX}".encode()


class LatestReadings(NamedTuple):
    """The last value of each gauge that has been read in one process."""

    pid: int
    role: str
    """"server" for the gauges that all processes share."""
    gauges: Mapping[str, int]


class Feed(Protocol):
    path: Path

    def write(self, report: Report, readings: Sequence[LatestReadings], *, is_final: bool) -> None:
        """Raises OSError."""


def open_feeds(jsonl: str | os.PathLike[str] | None, prometheus: str | os.PathLike[str] | None) -> list[Feed]:
    """Raises UsageError for a path that cannot be written, or that holds something else."""
    feeds: list[Feed] = []
    if jsonl is not None:
        feeds.append(JsonLines(Path(jsonl)))
    if prometheus is not None:
        feeds.append(PrometheusFile(Path(prometheus)))
    if len({os.path.realpath(feed.path) for feed in feeds}) < len(feeds):
        raise UsageError(f"--jsonl and --prometheus both name {jsonl}")
    return feeds


def _claim(path: Path, start: bytes, flag: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file():
            with open(path, "rb") as file:
                if file.read(len(start)) not in (b"", start):
                    raise UsageError(
                        f"will not change {path}, which was not written by {flag}; name another file, or delete it"
                    )
    except OSError as error:
        raise UsageError(f"cannot write to {path}: {error.strerror}; name another path") from None
    to_change = path if path.exists() else os.path.dirname(os.path.realpath(path))
    if path.is_dir() or not os.access(to_change, os.W_OK):
        raise UsageError(f"cannot write to {path}; name a file in a folder that you can write to")


class JsonLines:
    """The file is opened anew for each line, so that it may be rotated. An earlier watch's lines are kept."""

    def __init__(self, path: Path) -> None:
        if not _is_standard_output(path):
            _claim(path, _START_OF_A_LINE, "--jsonl")
        self.path = path

    def write(self, report: Report, readings: Sequence[LatestReadings], *, is_final: bool) -> None:
        line = json.dumps(_line(report, readings, is_final=is_final)).encode() + b"\n"
        if _is_standard_output(self.path):
            with open(1, "wb", closefd=False) as stream:
                stream.write(line)
            return
        # With O_NONBLOCK, a pipe that nobody reads is an error, and does not hold up the watch.
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
        try:
            size = os.fstat(descriptor).st_size
            if size and not self._ends_a_line():
                line = b"\n" + line
            if os.write(descriptor, line) < len(line):
                with suppress(OSError):
                    os.ftruncate(descriptor, size)
                raise OSError(0, "there is no room for a whole line")
        finally:
            os.close(descriptor)

    def _ends_a_line(self) -> bool:
        """It does not if the machine went down as an earlier watch wrote."""
        with open(self.path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() == b"\n"


def _is_standard_output(path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(1))
    return False


def _line(report: Report, readings: Sequence[LatestReadings], *, is_final: bool) -> dict[str, object]:
    watched, seen = report.run.watched, report.run.observations[0]
    assert watched
    gauges = []
    for row in watched.rows:
        gauges.append({**row.key._asdict(), "trend": row.trend, "floor": row.floor, "per_second": row.per_second})
    findings = []
    for one in report.findings:
        rates = {"per_second": one.per_second, "limit": one.limit, "seconds_to_limit": one.seconds_to_limit}
        findings.append({**one.key._asdict(), **rates, "evidence": list(one.evidence)})
    return {
        "version": 1,
        "watch": watched.master,
        "time": round(time.time(), 3),
        "duration_s": round(seen.seconds, 3),
        "final": is_final,
        "verdict": report.verdict,
        "ops": seen.ops,
        "reloads": watched.reloads,
        "readings": [reading._asdict() for reading in readings],
        "gauges": gauges,
        "findings": findings,
        "doubts": report.doubts,
    }


class PrometheusFile:
    """A new file takes the place of the old one in one step, as node_exporter's textfile collector needs."""

    def __init__(self, path: Path) -> None:
        _claim(path, _START_OF_METRICS, "--prometheus")
        self.path = path
        self._target = os.path.realpath(path)
        if _is_standard_output(path) or (path.exists() and not path.is_file()):
            raise UsageError(f"--prometheus replaces its file each time, so {path} must be an ordinary file")
        if not os.access(os.path.dirname(self._target), os.W_OK):
            raise UsageError(f"--prometheus replaces its file each time, so it must be able to write beside {path}")

    def write(self, report: Report, readings: Sequence[LatestReadings], *, is_final: bool) -> None:
        from prometheus_client import CollectorRegistry, write_to_textfile
        from prometheus_client.registry import Collector

        class OfThisReport(Collector):
            def collect(self) -> Iterator[Metric]:
                return _metrics(report, is_final=is_final)

        registry = CollectorRegistry()
        registry.register(OfThisReport())
        # Ctrl-C would leave the temporary file behind.
        with interruptions_held():
            write_to_textfile(self._target, registry)


def _metrics(report: Report, *, is_final: bool) -> Iterator[Metric]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    watched, seen = report.run.watched, report.run.observations[0]
    assert watched
    families: list[Metric] = []

    def family(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        # Two servers on one host must not have the same series.
        families.append(made := GaugeMetricFamily(_PREFIX + name, meaning, labels=["master", *labels]))
        return made

    master = str(watched.master)
    verdicts = family("verdict", "1 for the verdict that the watch would give if it ended now.", "verdict")
    for verdict in Verdict.CLEAN, Verdict.LEAK, Verdict.INCONCLUSIVE:
        verdicts.add_metric([master, verdict.value], int(report.verdict is verdict))
    family("running", "0 once the watch has ended.").add_metric([master], int(not is_final))
    family("updated_timestamp_seconds", "When this file was written.").add_metric([master], time.time())
    for name, count in ("requests", seen.ops), ("reloads", watched.reloads):
        families.append(counter := CounterMetricFamily(_PREFIX + name, "Since the watch began.", labels=["master"]))
        counter.add_metric([master], count)

    floor = family("floor", "The lowest recent value of a gauge, in its own unit.", "process", "gauge")
    growth = family("growth_per_second", "How fast that floor rises; 0 unless it does.", "process", "gauge")
    trends = family("trend", "1 for the trend that the gauge has.", "process", "gauge", "trend")
    for row in watched.rows:
        floor.add_metric([master, *row.key], row.floor)
        growth.add_metric([master, *row.key], row.per_second or 0)
        for state in get_args(State):
            trends.add_metric([master, *row.key, state], int(row.trend == state))

    time_left = family("seconds_to_limit", "When a growing gauge will run out, at its rate.", "process", "gauge")
    soonest: dict[tuple[str, str], float] = {}
    for finding in report.findings:
        if finding.seconds_to_limit is not None:
            soonest[finding.key] = min(finding.seconds_to_limit, soonest.get(finding.key, float("inf")))
    for key, seconds in soonest.items():
        time_left.add_metric([master, *key], seconds)

    incidents = family("incident", "1 while the report holds this incident.", "incident")
    for incident in Incident.CRASH, Incident.HANG, Incident.EXHAUSTION, Incident.RETIRING_WORKER:
        incidents.add_metric([master, incident.value], int(any(one.incident is incident for one in report.findings)))
    return iter(families)
