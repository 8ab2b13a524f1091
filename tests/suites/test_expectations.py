"""When a body shows that the code meant did not run."""

from proberlib.suites import expectations
from proberlib.suites.block import Block


def accepted(sections, *bodies):
    block = Block(sections, {}, {}, {"TEST_NGINX_SERVER_PORT": "1984"}, line=1)
    complaint = expectations.of_request(block, 0, "GET").complaint
    return [complaint(body) is None for body in bodies]


def test_once_a_body_has_been_right_only_a_new_failure_is_wrong():
    bodies = (b"old", b"new\n", b"old", b"failed to add", b"new")
    assert accepted({"response_body": b"new\n"}, *bodies) == [False, True, True, False, True]


def test_a_word_of_failure_that_the_right_body_had_is_no_failure():
    bodies = (b"count 2, max_fails 0", b"count 4, max_fails 0", b"count 4, timeout")
    assert accepted({"response_body_like": b"count 2"}, *bodies) == [True, True, False]
