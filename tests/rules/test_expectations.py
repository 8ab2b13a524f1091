import gzip
import json
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberlib.errors import CheckFailed
from proberlib.rules import pattern, strict_json, transforms
from proberlib.rules.expectations import failures
from proberlib.rules.load import parse
from proberlib.traffic.request import Response

OK = b"HTTP/1.1 200 OK\r\nX-A: b\r\n\r\n"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: Chunked\r\n\r\n"
DEFLATED = b"HTTP/1.1 200 OK\r\nContent-Encoding: deflate\r\n\r\n"


def judged(lines, raw):
    [case] = parse(b"name a\n" + lines.replace("; ", "\n").encode(), "a.rule")
    return list(failures(case.exchanges[0], Response(raw)))


@pytest.mark.parametrize(
    ("lines", "passing", "failing"),
    [
        ("expect status=-1", b"HTTP/1.1 2000\r\n\r\n", b"HTTP/1.1 200"),
        ("error_code_like ^-1$", b"", OK),
        (r'expect body~ "a\n" ', OK + rb'"a\n"', OK + rb'"A\n"'),
        ("expect body~HTTP/1.1 200", b"HTTP/1.1 100 Continue\r\n\r\n" + OK, OK),
        ("expect header~200 ok", OK, OK[:-2]),
        ("expect_not header~x-a; expect_not body~X-A", OK[:-2], OK),
        ("expect raw_response_headers_like~^HTTP.*X-A: b$", OK, OK.replace(b"b", b"b\r\nX: c")),
        ("dechunk; expect body~ab", CHUNKED + b"1;x=y\r\na\r\n01\r\nb\r\n0\r\n", CHUNKED + b"2\r\nab\r\n"),
        ("dechunk", CHUNKED + b"0\r\nT: 1\r\n\r\n", OK + b"0\r\n\r\n"),
        ("dechunk", CHUNKED + b"1\r\na\r\n0\r\n\r\n", CHUNKED + b"1\na\n0\n\n"),
        ("dechunk", CHUNKED + b"2\r\nab\r\n0\r\n\r\n", CHUNKED + b"1\r\nab\r\n0\r\n\r\n"),
        ("gunzip; expect body~ab", DEFLATED + zlib.compress(b"ab"), DEFLATED + zlib.compress(b"ab")[:-1]),
        ("gunzip; expect body~ab", DEFLATED + zlib.compress(b"ab")[2:-4], DEFLATED),
        ("gunzip", DEFLATED + gzip.compress(b"ab", mtime=0), OK + gzip.compress(b"ab", mtime=0)),
    ],
)
def test_responses_that_nginx_does_not_give(lines, passing, failing):
    assert judged(lines, passing) == []
    assert len(judged(lines, failing)) == 1


def test_a_failed_transform_skips_only_the_body_assertions():
    found = judged("expect body~z; json_sort; expect status=404", OK + b"{")
    assert [failure.split(":")[0] for failure in found] == ["json_sort", "expect status=404"]


def test_inflating_stops_at_its_limit(monkeypatch):
    monkeypatch.setattr(transforms, "MAX_INFLATED_BYTES", 1 << 20)
    assert judged("gunzip", DEFLATED + zlib.compress(bytes(1 << 20))) == []
    assert "more than 1 MiB" in judged("gunzip", DEFLATED + zlib.compress(bytes(2 << 20)))[0]


def test_a_search_that_does_not_end_fails(monkeypatch):
    monkeypatch.setattr(pattern, "MAX_SEARCH_SECONDS", 0.02)
    with pytest.raises(CheckFailed, match="simplify"):
        judged("expect raw_response_headers_like~^(a|aa)+$", b"a" * 200 + b"!\r\n\r\n")


def test_json_sort_keeps_the_spelling_of_numbers():
    written = r'{"é": [1.50, -0, 1E+05, 2e-007, 3E00], "Z": {"b": "\/\\u\n1E+05", "a": null}}'
    expected = r'{"Z":{"a":null,"b":"/\\u\n1E+05"},"é":[1.50,-0,1e5,2e-7,3e0]}'
    assert strict_json.canonical(written.encode()) == expected.encode()
    assert strict_json.canonical(b"[" * 32 + b"]" * 32) == b"[" * 32 + b"]" * 32


@pytest.mark.parametrize(
    "data",
    [b'{"a":1,"a":1}', rb'"\u0041"', b'"\t"', b'"\xff"', b"1 2", b"NaN", b"", b"[" * 33 + b"]" * 33, b"[" * 9999],
    ids=lambda data: repr(data[:20]),
)
def test_json_with_a_doubtful_reading_is_refused(data):
    with pytest.raises(ValueError):
        strict_json.canonical(data)


TEXT = st.text(st.characters(min_codepoint=32, codec="utf-8"), max_size=4)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(JSON)
def test_json_sort_agrees_with_a_sorted_dump(value):
    expected = json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    assert strict_json.canonical(json.dumps(value, ensure_ascii=False, indent=1).encode()) == expected.encode()
