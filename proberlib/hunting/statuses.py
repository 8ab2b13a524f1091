"""A path that only ever gave errors was probably not the code that the user meant to test."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from proberlib.hunting.findings import Trial


def judge_statuses(trials: Sequence[Trial], expected: Collection[int]) -> None:
    """`trials` are those of one path. One good status will do: a static file rightly refuses a POST."""
    for trial in trials:
        trial.served = sum(n for status, n in trial.statuses.items() if 100 <= status < 400 or status in expected)
    seen = {status for trial in trials for status in trial.statuses}
    if seen and not any(trial.served for trial in trials):
        answers = sorted(status for status in seen if status > 0)
        only = f"only ever answered {', '.join(map(str, answers))}" if answers else "never answered"
        cure = f"; if that is meant, expect status {answers[0]} (--expect-status)" if answers else ""
        for trial in trials:
            trial.doubt = trial.doubt or f"it {only}, so the code under test may never have run{cure}"
