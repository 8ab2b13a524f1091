from collections import Counter

import pytest

from proberlib.hunting.operations import statuses
from proberlib.traffic.request import NO_STATUS
from proberlib.verdict.doubts import DoubtKind


@pytest.mark.parametrize(
    ("status", "expected", "served"),
    [(99, (), 0), (100, (), 3), (399, (), 3), (400, (), 0), (404, [404], 3), (NO_STATUS, (), 0), (NO_STATUS, [444], 3)],
)
def test_what_counts_as_served(status, expected, served):
    assert statuses.served(Counter({status: 3}), expected) == served


def test_half_of_the_requests_is_enough():
    assert statuses.refusal(Counter({200: 5, 503: 5}), ()) is None
    assert statuses.refusal(Counter(), ()) is None


@pytest.mark.parametrize(
    ("seen", "cause", "cure"),
    [
        ({200: 5, 503: 6}, "only 5 of 11 requests were served, and the rest got 503,", "lift any rate limit, or if"),
        ({200: 1, NO_STATUS: 6}, "only 1 of 7 requests were served, and the rest got no answer,", "run; if that is"),
        ({500: 2, 404: 1, NO_STATUS: 1}, "it only ever answered 404, 500,", "expect status 500 "),
        ({NO_STATUS: 1}, "it never answered,", "expect status 444 "),
    ],
)
def test_a_refusal_gives_its_cause_and_its_cure(seen, cause, cure):
    doubt = statuses.refusal(Counter(seen), ())
    assert doubt.startswith(cause) and cure in doubt


@pytest.mark.parametrize(("is_guessed", "kind"), [(True, DoubtKind.UNEXERCISED), (False, DoubtKind.REFUSED)])
def test_only_a_request_that_we_made_up_may_be_refused(is_guessed, kind):
    assert statuses.doubt_of("it was refused", Counter({404: 3}), is_guessed=is_guessed).kind is kind
