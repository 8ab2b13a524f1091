import pytest

from proberlib.errors import UsageError
from proberlib.traffic.request import Request
from proberlib.traffic.request_file import MAX_REQUEST_BYTES, read_request

CLEAN = b"POST /up HTTP/1.1\r\nHost: x\r\nContent-Length: 7\r\n\r\na=1\nb=2"


def read(tmp_path, data):
    (tmp_path / "r.http").write_bytes(data)
    return read_request(tmp_path / "r.http").request


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.replace(b"\r\n", b"\n"),
        CLEAN.replace(b"\r\n", b"\r"),
        CLEAN.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") + b"\r\n",
        b"\xef\xbb\xbf\n\n" + CLEAN + b"\n\n",
        CLEAN.replace(b"POST /up ", b"POST\t/up  ").replace(b"x\r\n", b"x \t\r\n"),
        CLEAN.replace(b"Content-Length: 7\r\n", b""),
    ],
    ids=["clean", "lf", "cr", "crlf", "bom-and-blank-lines", "tabs", "no-length"],
)
def test_a_file_as_saved_gives_the_same_request(tmp_path, saved):
    assert read(tmp_path, saved) == Request("/up", "POST", (("Content-Length", "7"),), b"a=1\nb=2", "x", CLEAN)


def test_a_head_needs_no_final_empty_line(tmp_path):
    assert read(tmp_path, b"GET / HTTP/1.0").raw == b"GET / HTTP/1.0\r\n\r\n"


def test_a_binary_body_is_left_alone(tmp_path):
    body = bytes(range(256)) + b"\r\n\n"
    assert read(tmp_path, b"PUT / HTTP/1.0\nContent-Length: 259\n\n" + body).raw.endswith(b"\r\n\r\n" + body)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "want a request line"),
        (CLEAN.decode().encode("utf-16"), "save it as UTF-8"),
        (CLEAN + b"more", "Content-Length is 7, but the body has 11 bytes"),
        (CLEAN.replace(b": 7", b": seven"), "is not a number"),
        (CLEAN.replace(b"\r\n\r\n", b"\r\n"), "the body must come after an empty line"),
        (b"GET / HTTP/1.1\n\nHost: x\n", "needs a Host header"),
        (b"POST / HTTP/1.1\nHost: x\nTransfer-Encoding: chunked\n\n1\r\na\r\n", "chunk of size 0"),
        (b"x" * (MAX_REQUEST_BYTES + 1), "larger than 16 MiB"),
    ],
    ids=range(8),
)
def test_an_unclear_file_is_refused_with_the_cause(tmp_path, saved, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, saved)
