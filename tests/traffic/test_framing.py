import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberlib.traffic.chunks import BadFraming, dechunk
from proberlib.traffic.framing import Framer, read_framed

seeded = settings(derandomize=True, max_examples=150, deadline=None)
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n"
DATA = st.lists(st.sampled_from([b"\r\n", b"\r\n\r\n", b"0", b"a" * 17]), min_size=1, max_size=4).map(b"".join)


def chunked(chunks, extension=b"", trailers=b""):
    return b"".join(b"%X%s\r\n%s\r\n" % (len(c), extension, c) for c in chunks) + b"0\r\n" + trailers + b"\r\n"


BODIES = st.builds(
    chunked, st.lists(DATA, max_size=4), st.sampled_from([b"", b";a=b"]), st.sampled_from([b"", b"T: 1\r\n"])
)
RESPONSES = st.one_of(
    BODIES.map(lambda body: CHUNKED + body),
    (DATA | st.just(b"")).map(lambda body: OK + b"content-length:  %d \r\n\r\n%s" % (len(body), body)),
    st.sampled_from([100, 204, 304]).map(lambda status: b"HTTP/1.1 %d\r\nContent-Length: 9\r\n\r\n" % status),
)


@seeded
@given(RESPONSES, st.binary(max_size=9), st.integers(1, 60))
def test_the_end_is_found_as_soon_as_it_arrives_however_the_bytes_are_cut(response, surplus, step):
    framer, stream = Framer(), response + surplus
    arrived = step
    while arrived < len(response):
        assert framer.find_end(bytearray(stream[:arrived])) is None
        arrived += step
    assert framer.find_end(bytearray(stream[:arrived])) == len(response)


@seeded
@given(RESPONSES, st.integers(0, 150), st.binary(min_size=1, max_size=3))
def test_a_damaged_response_has_an_end_within_it_or_is_refused(response, offset, damage):
    data = bytearray(response)
    data[offset : offset + 1] = damage
    try:
        assert (Framer().find_end(data) or 0) <= len(data)
    except BadFraming as error:
        assert str(error)


@seeded
@given(st.lists(DATA, max_size=5), st.integers(3, 200))
def test_dechunk_undoes_chunking_and_refuses_a_body_that_was_cut_short(chunks, missing):
    assert dechunk(chunked(chunks)) == b"".join(chunks)
    with pytest.raises(BadFraming):
        dechunk(chunked(chunks)[:-missing])


@pytest.fixture
def pair():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


def test_one_response_is_read_from_a_connection_that_stays_open(pair):
    for body in b"a", b"b":
        pair[1].sendall(OK + b"Content-Length: 1\r\nContent-Length: 01\r\n\r\n" + body + b"surplus")
        assert read_framed(pair[0], 5).body == body


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"", "closed after 0 bytes"),
        (OK + b"Content-Length: 2\r\n\r\na", "before a whole response"),
        (CHUNKED + b"0\r\nT: 1\r\n", "before a whole response"),
        (OK + b"X-Content-Length: 0\r\n\r\n", "neither"),
        (OK + b"Content-Length: +1\r\n\r\na", "not a number"),
        (OK + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", "two different"),
        (CHUNKED + b"-1\r\n", "size line"),
    ],
)
def test_a_response_with_no_certain_end_is_an_os_error(pair, sent, cause):
    pair[1].sendall(sent)
    pair[1].close()
    with pytest.raises(OSError, match=cause):
        read_framed(pair[0], 5)


def test_silence_is_a_timeout(pair):
    with pytest.raises(TimeoutError):
        read_framed(pair[0], 0.01)
