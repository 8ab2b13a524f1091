import socket
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberlib.traffic.chunks import BadFraming, dechunk
from proberlib.traffic.http1 import ResponseParser
from proberlib.traffic.reading import Reader, read_response, read_together
from proberlib.traffic.request import MAX_RESPONSE_BYTES

seeded = settings(derandomize=True, max_examples=150, deadline=None)
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n"
INTERIM = [b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"]
DATA = st.lists(st.sampled_from([b"\r\n", b"\r\n\r\n", b"0", b"a" * 17]), min_size=1, max_size=4).map(b"".join)


def chunked(chunks, extension=b"", trailers=b""):
    return b"".join(b"%X%s\r\n%s\r\n" % (len(c), extension, c) for c in chunks) + b"0\r\n" + trailers + b"\r\n"


BODIES = st.builds(
    chunked, st.lists(DATA, max_size=4), st.sampled_from([b"", b";a=b"]), st.sampled_from([b"", b"T: 1\r\n"])
)
RESPONSES = st.one_of(
    BODIES.map(lambda body: CHUNKED + body),
    (DATA | st.just(b"")).map(lambda body: OK + b"content-length:  %d \r\n\r\n%s" % (len(body), body)),
    st.sampled_from([101, 204, 304]).map(lambda status: b"HTTP/1.1 %d\r\nContent-Length: 9\r\n\r\n" % status),
)


@seeded
@given(
    st.lists(st.sampled_from(INTERIM), max_size=3).map(b"".join), RESPONSES, st.binary(max_size=9), st.integers(1, 60)
)
def test_the_end_is_found_as_soon_as_it_arrives_however_the_bytes_are_cut(interim, final, surplus, step):
    parser, stream = ResponseParser(), interim + final + surplus
    for start in range(0, len(stream), step):
        parser.feed(stream[start : start + step])
        assert parser.complete == (start + step >= len(interim + final))
    assert (parser.surplus, parser.response.raw) == (surplus, stream)
    assert (parser.response.status, parser.response.head) == (int(final[9:12]), final.partition(b"\r\n\r\n")[0])


@seeded
@given(RESPONSES, st.integers(0, 150), st.binary(min_size=1, max_size=3))
def test_a_damaged_response_is_kept_as_it_came(response, offset, damage):
    data, parser = response[:offset] + damage + response[offset + 1 :], ResponseParser()
    parser.feed(data)
    assert parser.response.raw == data
    assert not (parser.complete and parser.unframed)


def test_a_long_body_is_followed_to_its_end_and_only_its_start_is_kept():
    parser = ResponseParser()
    parser.feed(CHUNKED)
    for _ in range(10):
        parser.feed(chunked([bytes(1 << 20)])[:-5])
    parser.feed(chunked([]))
    assert (parser.keeps_alive, len(parser.response.raw)) == (True, MAX_RESPONSE_BYTES)
    assert parser.response.content == bytes(7 << 20)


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


def read_framed(sock):
    read_together([reader := Reader(sock, 5, ResponseParser(), until="framed end")])
    if reader.error:
        raise reader.error
    return reader.response


def test_one_response_is_read_from_a_connection_that_stays_open(pair):
    for body in b"a", b"b":
        pair[1].sendall(OK + b"Content-Length: 1\r\nContent-Length: 01\r\n\r\n" + body + b"surplus")
        assert read_framed(pair[0]).body == body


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
        read_framed(pair[0])


def test_silence_is_a_timeout(pair):
    with pytest.raises(TimeoutError):
        read_response(pair[0], 0.01)


def test_a_dropped_parser_frees_its_response_at_once():
    parser = ResponseParser()
    parser.feed(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
    dropped = weakref.ref(parser)
    del parser
    assert dropped() is None
