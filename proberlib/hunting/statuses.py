"""A trial whose requests were mostly refused has not tested the code behind the refusal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from proberlib.hunting.results import Trial
from proberlib.traffic.request import NO_STATUS

# nginx's name for closing the connection without a reply.
_CLOSED = 444


def served(statuses: Counter[int], expected: Collection[int]) -> int:
    """The replies that were no error, or an expected one."""
    return sum(n for status, n in statuses.items() if 100 <= status < 400 or _as_configured(status) in expected)


def refusal(statuses: Counter[int], expected: Collection[int]) -> str | None:
    """The cause and the cure, if fewer than half of the requests were served."""
    good, total = served(statuses, expected), statuses.total()
    if 2 * good >= total:
        return None
    errors = [status for status, _ in statuses.most_common() if not served(Counter([status]), expected)]
    answers = ", ".join(str(status) for status in sorted(errors) if status != NO_STATUS)
    if good:
        cause = f"only {good} of {total} requests were served, and the rest got {answers or 'no answer'}"
    else:
        cause = f"it only ever answered {answers}" if answers else "it never answered"
    lift = "lift any rate limit, or " if errors[0] in (429, 503) else ""
    return (
        f"{cause}, so the code under test may {'hardly' if good else 'never'} have run; "
        f"{lift}if that is meant, expect status {_as_configured(errors[0])} (--expect-status)"
    )


def excuse_harmless_refusals(trials: Sequence[Trial]) -> None:
    """A static file rightly refuses a POST. That casts no doubt, as long as other requests did reach the path."""
    reached = {trial.target for trial in trials if trial.served and not trial.unexercised}
    for trial in trials:
        if trial.unexercised and trial.target in reached:
            trial.doubt = None


def _as_configured(status: int) -> int:
    return _CLOSED if status == NO_STATUS else status
