import gzip
import json

import pytest

from proberlib.errors import UsageError
from proberlib.traffic import access_log
from proberlib.traffic.access_log import read_access_log


def combined(request, status=200):
    return f'192.0.2.1 - - [26/Dec/2026:07:00:00 +0000] "{request}" {status} 3 "-" "curl/7.88"'


@pytest.fixture
def read(tmp_path):
    def read(data, name="access.log"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        logged = read_access_log(tmp_path / name)
        return [(request.method, request.host, request.path) for request in logged.requests], logged.notes

    return read


@pytest.mark.parametrize(
    ("line", "request_"),
    [
        (combined("GET /a?b=1 HTTP/1.1"), ("GET", None, "/a?b=1")),
        (combined("POST /a HTTP/2.0"), ("POST", None, "/a")),
        (combined("GET http://shop.example/a HTTP/1.1"), ("GET", "shop.example", "/a")),
        (combined(r"GET /caf\xC3\xA9\x22 HTTP/1.1"), ("GET", None, "/caf%C3%A9%22")),
        ("shop.example:443 " + combined("HEAD /a HTTP/1.1"), ("HEAD", "shop.example", "/a")),
        (json.dumps({"host": "shop.example", "request": "GET /a HTTP/1.1"}), ("GET", "shop.example", "/a")),
        (json.dumps({"request_method": "POST", "request_uri": "/é", "http_host": "-"}), ("POST", None, "/%C3%A9")),
        (json.dumps({"uri": "/a b%", "args": "q=1&r", "status": 200}), ("GET", None, "/a%20b%25?q=1&r")),
        (json.dumps({"uri": "/a?q=1", "args": "q=1"}), ("GET", None, "/a?q=1")),
        (json.dumps({"uri": "/index.php", "request_uri": "/a", "args": ""}), ("GET", None, "/a")),
        (json.dumps({"request": {"method": "PUT", "path": "/a", "query": "?b"}}), ("PUT", None, "/a?b")),
        (json.dumps({"log": combined("GET /a HTTP/1.1") + "\n"}), ("GET", None, "/a")),
        (r'Dec 26 web nginx: {"uri":"/a", "query_string":"q=\x22"}', ("GET", None, "/a?q=%22")),
        ("time:07:00\thost:192.0.2.1\treq:GET /a?b HTTP/1.1\tvhost:shop.example", ("GET", "shop.example", "/a?b")),
        ("host:2001:db8::1\tmethod:POST\turi:/a\targs:b=1\treferer:http://c/d", ("POST", None, "/a?b=1")),
        ("host:shop.example\turi:/a?b=1\targs:-", ("GET", "shop.example", "/a?b=1")),
        ("192.0.2.1|26/Dec/2026:07:00:00 +0000|GET /a?b=1|2 HTTP/1.1|200|-", ("GET", None, "/a?b=1|2")),
        ("shop.example | 192.0.2.1 | POST | /a?b | HTTP/1.1 | 200", ("POST", "shop.example", "/a?b")),
        ("192.0.2.1|GET|/a|b=1|200|http://c/d", ("GET", None, "/a?b=1")),
        ("192.0.2.1\tGET\thttps://shop.example/a\t200", ("GET", "shop.example", "/a")),
        ('[26/Dec/2026] 200 - GET https shop.example "/a" [Client 192.0.2.1]', ("GET", "shop.example", "/a")),
        ('status=200 method=HEAD uri="/a" args="b=1" host=shop.example', ("HEAD", "shop.example", "/a?b=1")),
    ],
)
def test_each_format(read, line, request_):
    assert read(line) == ([request_], [])


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("\n\t", " \r\n\r\n"), ("", "\r")])
def test_a_log_as_it_may_be_saved(read, start, end):
    text = start + "".join(combined(f"GET /{name} HTTP/1.1") + end for name in "ab")
    expected = [("GET", None, "/a"), ("GET", None, "/b")], []
    assert read(text) == read(gzip.compress(text.encode()), "access.log.2.gz") == expected


def test_a_rare_kind_of_request_is_not_crowded_out_by_a_common_one(read):
    lines = [combined(f"GET /item/{number} HTTP/1.1") for number in range(500)] + [combined("GET /cart HTTP/1.1")]
    requests, notes = read("\n".join(lines))
    assert [path for *_, path in requests[:3]] == ["/item/0", "/cart", "/item/1"]
    assert len(requests) == 100
    assert notes[0].endswith("100 of its 501 different requests were chosen")


def test_what_is_left_out_is_said(read):
    requests, notes = read("\n".join(map(combined, ["DELETE /a HTTP/1.1", r"\x16\x03\x01", "GET / HTTP/1.0"])))
    assert requests == [("DELETE", None, "/a"), ("GET", None, "/")]
    assert [note.partition(": ")[2] for note in notes] == ["1 of its lines hold no request"]


def test_only_the_start_of_a_huge_log_is_read(read, monkeypatch):
    monkeypatch.setattr(access_log, "MOST_BYTES", 1 << 20)
    requests, notes = read((combined("GET /a HTTP/1.1") + "\n") * 20_000 + combined("GET /b HTTP/1.1"))
    assert (requests, notes[0].partition(": ")[2]) == ([("GET", None, "/a")], "only its first 1 MiB were read")


@pytest.mark.parametrize(
    ("data", "name", "message"),
    [
        (b"", "a.log", "has no request to send"),
        (combined("GET / HTTP/1.1").encode("utf-16"), "a.log", "must be UTF-8"),
        (b"plain", "a.gz", "cannot read .*Not a gzipped file"),
    ],
)
def test_a_file_with_no_request_is_refused(read, data, name, message):
    with pytest.raises(UsageError, match=message):
        read(data, name)
