"""A trial whose requests were mostly refused has not tested the code behind the refusal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from proberlib.traffic.request import NO_STATUS
from proberlib.verdict.coverage import statuses_in_words
from proberlib.verdict.doubts import Doubt, DoubtKind

# nginx's name for closing the connection without a reply.
CLOSED = 444
REDIRECTS = range(300, 400)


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
        effect = "the code under test may hardly have run"
    else:
        cause = f"it only ever answered {answers}" if answers else "it never answered"
        effect = "the code under test may never have run"
    cure = f"if that is meant, expect status {_as_configured(errors[0])} (--expect-status)"
    if errors[0] in (429, 503):
        cure = f"lift any rate limit, or {cure}"
    return f"{cause}, so {effect}; {cure}"


def doubt_of(refused: str, statuses: Counter[int], *, is_guessed: bool) -> Doubt:
    """`refused` is from `refusal`. A request that the user did not ask for may be refused with no harm done."""
    if is_guessed:
        return Doubt(DoubtKind.UNEXERCISED, refused, brief=f"it answered {statuses_in_words(statuses)}")
    return Doubt(DoubtKind.REFUSED, refused)


def _as_configured(status: int) -> int:
    return CLOSED if status == NO_STATUS else status
