import pytest

from proberlib.traffic.request import Request
from proberlib.traffic.request_head import pipelined_heads, split_head

HEAD = b"HEAD /b HTTP/1.1\r\n\r\n"
CHUNKED = b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


def test_a_malformed_head_is_described_as_far_as_it_goes():
    head, rest = split_head(b"\r\nget\nhost:  a \nX : \xe9\nContent-Length: -1\n\nrest")
    assert head.request == Request("", "get", (("X ", "\udce9"), ("Content-Length", "-1")), host="a")
    assert (head.has_valid_request_line, head.content_length, rest) == (False, None, b"rest")


@pytest.mark.parametrize(
    ("data", "methods"),
    [
        (b"", [""]),
        (b"GET /a HTTP/1.1\r\n\r\n" + HEAD + b"junk", ["GET", "HEAD"]),
        (b"POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\nab" + HEAD, ["POST", "HEAD"]),
        (b"POST / HTTP/1.1\r\nContent-Length: 20\r\n\r\n" + HEAD, ["POST"]),
        (CHUNKED + b"14\r\n" + HEAD + b"\r\n0\r\n\r\n" + HEAD, ["PUT", "HEAD"]),
        (CHUNKED + b"0\r\nA: b\r\n\r\n" + HEAD, ["PUT", "HEAD"]),
        (CHUNKED + b"zz\r\n\r\n" + HEAD, ["PUT"]),
    ],
)
def test_pipelined_requests_are_found_by_their_framing(data, methods):
    assert [head.request.method for head in pipelined_heads(data)] == methods
