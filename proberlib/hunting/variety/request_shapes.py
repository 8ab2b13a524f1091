"""The shapes that vary a request's method, headers, path or body."""

from __future__ import annotations

from proberlib.hunting.variety import pages
from proberlib.hunting.variety.shape import DATE, ETAG, URL, Manner, Shape

PLAIN = Shape("plain")

_LONG_AGO, _FAR_AHEAD = "Mon, 01 Jan 2001 00:00:00 GMT", "Fri, 01 Jan 2100 00:00:00 GMT"
_HTTP_1_0 = b" HTTP/1.1\r\n", b" HTTP/1.0\r\n"
# This is more than `client_body_buffer_size`, so nginx writes it to a file.
_SPOOLED = 100 << 10
_FORM = (("Content-Type", "application/x-www-form-urlencoded"),)
_JSON = (("Content-Type", "application/json"),)
_XML = (("Content-Type", "application/xml"),)
_MULTIPART = (("Content-Type", "multipart/form-data; boundary=----proberlib"),)
_PART_OF_A_FILE = (
    ("Content-Type", "application/octet-stream"),
    ("Content-Disposition", 'attachment; filename="a.bin"'),
    ("Content-Range", "bytes 0-4/10"),
)
_BROWSER = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/120.0 Safari/537.36"
_PROPERTIES = b'<?xml version="1.0"?><propfind xmlns="DAV:"><prop><getcontentlength/><displayname/></prop></propfind>'
_LOCK = b'<lockinfo xmlns="DAV:"><lockscope><exclusive/></lockscope><locktype><write/></locktype></lockinfo>'


def _with(name: str, *headers: str) -> Shape:
    """Each header is written as it is sent."""
    fields = (header.partition(":") for header in headers)
    return Shape(name, headers=tuple((field, value.strip()) for field, _, value in fields))


def _malformed(name: str, old: bytes, new: bytes) -> Shape:
    return Shape(name, garbles=(old, new), manner=Manner.MALFORMED, protocol="http1")


def _adding(name: str, lines: bytes) -> Shape:
    return _malformed(name, b"\r\n\r\n", b"\r\n%s\r\n\r\n" % lines)


def _multipart(file: bytes, file_name: bytes = b"a.txt") -> bytes:
    start = b'------proberlib\r\nContent-Disposition: form-data; name="%s"'
    field = start % b"name" + b"\r\n\r\nvalue\r\n"
    upload = start % b"file" + b'; filename="%s"\r\nContent-Type: text/plain\r\n\r\n%s\r\n' % (file_name, file)
    return field + upload + b"------proberlib--\r\n"


METHODS = (
    Shape("head", "HEAD"),
    Shape("options", "OPTIONS"),
    Shape("propfind", "PROPFIND", headers=(("Depth", "1"),)),
    Shape("propfind-with-body", "PROPFIND", headers=(("Depth", "0"), *_XML), body=_PROPERTIES),
    Shape("propfind-malformed", "PROPFIND", headers=_XML, body=_PROPERTIES[:-30]),
    Shape("http-1.0", garbles=_HTTP_1_0, protocol="http1"),
    _malformed("http-1.0-no-host", b" HTTP/1.1\r\nHost:", b" HTTP/1.0\r\nX-Host:"),
    _malformed("http-0.9", b" HTTP/1.1\r\n", b"\r\n"),
    Shape("pipelined", manner=Manner.PIPELINES, protocol="http1"),
    Shape("head-then-get", "HEAD", manner=Manner.ASKS_AGAIN, protocol="http1"),
    Shape("head-in-pieces", manner=Manner.SENDS_IN_PIECES, protocol="http1"),
)

_PUT = Shape("put", "PUT", needs_file=True, sends_own_body=True)
_ELSEWHERE = (("Destination", f"{URL}.copy"),)
CHANGING_METHODS = (
    _PUT,
    Shape("put-empty", "PUT", needs_file=True, body=b""),
    Shape("put-large", "PUT", needs_file=True, body=pages.html(_SPOOLED)),
    Shape("put-chunked", "PUT", needs_file=True, sends_own_body=True, chunk_bytes=100, protocol="http1"),
    Shape("patch", "PATCH", needs_file=True, sends_own_body=True),
    Shape("proppatch", "PROPPATCH", headers=_XML, needs_file=True, body=_PROPERTIES.replace(b"find", b"ertyupdate")),
    Shape("copy", "COPY", headers=_ELSEWHERE, needs_file=True, after=_PUT),
    Shape("move", "MOVE", headers=_ELSEWHERE, needs_file=True, after=_PUT),
    Shape("delete", "DELETE", needs_file=True, after=_PUT),
    Shape("delete-absent", "DELETE", below="absent"),
    Shape("mkcol", "MKCOL", below="proberlib-folder/"),
    Shape("lock", "LOCK", headers=_XML, below="proberlib-locked.txt", body=_LOCK),
    Shape("unlock", "UNLOCK", headers=(("Lock-Token", "<urn:1>"),), below="proberlib-locked.txt"),
    Shape("purge", "PURGE", after=PLAIN),
    Shape("purge-absent", "PURGE", below="absent"),
    Shape("purge-wildcard", "PURGE", below="*", after=PLAIN),
)

RANGES = (
    _with("range", "Range: bytes=1-20"),
    _with("range-open", "Range: bytes=2-"),
    _with("range-suffix", "Range: bytes=-5"),
    _with("ranges", "Range: bytes=0-0,2-2,10-99,-1"),
    _with("range-beyond-end", "Range: bytes=99999999-"),
    _with("range-malformed", "Range: bytes=9-1,x"),
    _with("if-range", "Range: bytes=0-1", f"If-Range: {ETAG}"),
    _with("if-range-stale", "Range: bytes=0-1", f"If-Range: {_LONG_AGO}"),
)

CONDITIONS = (
    _with("if-match", f"If-Match: {ETAG}"),
    _with("if-match-other", 'If-Match: "other", W/"v1"'),
    _with("if-none-match", f"If-None-Match: {ETAG}"),
    _with("if-none-match-any", "If-None-Match: *"),
    _with("if-none-match-other", 'If-None-Match: "other"'),
    _with("if-modified-since", f"If-Modified-Since: {DATE}"),
    _with("if-modified-since-long-ago", f"If-Modified-Since: {_LONG_AGO}"),
    _with("if-unmodified-since", f"If-Unmodified-Since: {_FAR_AHEAD}"),
    _with("if-unmodified-since-long-ago", f"If-Unmodified-Since: {_LONG_AGO}"),
)

HEADERS = (
    _with(
        "browser",
        f"User-Agent: {_BROWSER}",
        "Accept: text/html,*/*;q=0.8",
        "Accept-Language: en-GB,en;q=0.5",
        "Referer: http://example.test/a?b=c",
        "Origin: http://example.test",
        "Cache-Control: no-cache",
    ),
    _with("forwarded", "X-Forwarded-For: 192.0.2.1, 2001:db8::1", "X-Forwarded-For: unknown", "X-Real-IP: 192.0.2.1"),
    _with("upgrade", "Upgrade: h2c", "TE: trailers", "Via: 1.1 proxy"),
    _with("cookies", "Cookie: session=abc123; theme=dark; id=1"),
    _with("cookies-odd", 'Cookie: =; a; b=; ;c="d', "Cookie: e=f"),
    _with("auth-basic", "Authorization: Basic dXNlcjpwYXNzd29yZA=="),
    _with("auth-bearer", "Authorization: Bearer eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl"),
    _with("auth-malformed", "Authorization: Basic"),
    Shape("no-encoding", without=("Accept-Encoding",)),
    *(_with(f"encoding-{name}", f"Accept-Encoding: {name}") for name in ("gzip", "deflate", "br", "zstd")),
    _with("encoding-weights", "Accept-Encoding: gzip;q=0, br;q=0.5, identity;q=1, *;q="),
    Shape("no-headers", without=("Accept-Encoding", "Accept", "User-Agent", "Cookie", "Authorization", "Content-Type")),
    _with("empty-headers", "Accept:", "Accept-Encoding:", "Cookie:", "User-Agent:", "Referer:", "Content-Type:"),
    _with("repeated-headers", "X-A: 1", "X-A: 2", "Accept: a/b", "Accept: */*", "Referer: /a", "Referer: /b"),
    _with("many-headers", *(f"X-Header-{number}: {number}" for number in range(70))),
    _with("long-headers", f"Cookie: a={'c' * 6000}", f"User-Agent: {'u' * 3000}", f"X-{'n' * 200}: {'v' * 3000}"),
    _with("non-ascii-header", "User-Agent: caf\u00e9 \udcff\udcfe"),
)

PATHS = (
    Shape("query", query="id=1&name=value&q=a+b&callback=f"),
    Shape("query-empty", query=""),
    Shape("query-odd", query="a&=&b=&a=1&a=2&&c=%&d=%zz%00%ff;e"),
    Shape("query-long", query=f"q={'%E2%82%AC' * 400}"),
    Shape("path-absent", below="absent.html"),
    Shape("path-escapes", below="a%20b//./c/../%25%3F%22%3C%C3%A9%FF%0A"),
    Shape("path-long", below="/".join(["p" * 200] * 15)),
    # nginx takes 8 kB, and each of these characters grows when it is escaped.
    Shape("path-longest", below='"' * 7500),
    Shape("folder", lists_folder=True),
    Shape("folder-propfind", "PROPFIND", headers=(("Depth", "1"),), lists_folder=True),
)

REJECTED = (
    _malformed("bad-request-line", b" ", b"\x01 "),
    _malformed("bad-version", b" HTTP/1.1", b" HTTP/9.9"),
    _malformed("no-host", b"\r\nHost:", b"\r\nX-Host:"),
    _malformed("bad-host", b"\r\nHost: ", b"\r\nHost: ../"),
    _malformed("bad-escape", b" /", b" /%zz/../../"),
    _malformed("path-too-long", b" /", b" /" + b"p" * 9000),
    _adding("header-too-long", b"X-Long: " + b"v" * 9000),
    _adding("bad-length", b"Content-Length: none"),
    _adding("unknown-transfer-encoding", b"Transfer-Encoding: other"),
    Shape("body-too-large", headers=(("Content-Length", "9" * 11),), body=b"a" * 100, manner=Manner.LEAVES_IN_BODY),
)

BODIES = (
    Shape("body-empty", body=b"", headers=_FORM),
    Shape("body-without-type", body=b"a=1"),
    Shape("body-on-get", "GET", body=b"a=1"),
    Shape("body-then-get", sends_own_body=True, manner=Manner.ASKS_AGAIN, protocol="http1"),
    Shape("body-chunked", sends_own_body=True, chunk_bytes=100, protocol="http1"),
    Shape("body-chunked-empty", body=b"", headers=_FORM, chunk_bytes=1, protocol="http1"),
    Shape("body-chunked-large", body=pages.html(_SPOOLED), chunk_bytes=5000, protocol="http1"),
    Shape(
        "body-bad-chunk",
        body=b"a=1",
        chunk_bytes=2,
        garbles=(b"\r\n1\r\n1", b"\r\nzz\r\n1"),
        manner=Manner.MALFORMED,
        protocol="http1",
    ),
    Shape("body-in-pieces", sends_own_body=True, manner=Manner.SENDS_IN_PIECES, protocol="http1"),
    Shape(
        "body-after-expect",
        headers=(("Expect", "100-continue"),),
        sends_own_body=True,
        manner=Manner.AWAITS_CONTINUE,
        protocol="http1",
    ),
    Shape("body-cut-short", sends_own_body=True, manner=Manner.LEAVES_IN_BODY),
    Shape("body-binary", body=pages.noise(3000), headers=(("Content-Type", "application/octet-stream"),)),
    Shape("body-part", body=b"12345", headers=_PART_OF_A_FILE),
    Shape("form", body=b"name=value&id=1&text=a+b%20c", headers=_FORM),
    Shape("form-malformed", body=b"=&a&b=%&c=%zz&&a=1&a=\0\xff&name", headers=_FORM),
    Shape("form-large", body=b"name=value&text=" + b"x" * _SPOOLED, headers=_FORM),
    Shape("json", body=pages.in_json(3), headers=_JSON),
    Shape("json-malformed", body=pages.in_json(3)[:-25], headers=_JSON),
    Shape("xml", body=pages.in_xml(3), headers=_XML),
    Shape("multipart", body=_multipart(b"text"), headers=_MULTIPART),
    Shape("multipart-empty-file", body=_multipart(b"", b""), headers=_MULTIPART),
    Shape("multipart-large", body=_multipart(pages.html(_SPOOLED)), headers=_MULTIPART),
    Shape("multipart-chunked", body=_multipart(b"text" * 500), headers=_MULTIPART, chunk_bytes=700, protocol="http1"),
    Shape(
        "multipart-in-pieces",
        body=_multipart(b"text" * 500),
        headers=_MULTIPART,
        manner=Manner.SENDS_IN_PIECES,
        protocol="http1",
    ),
    Shape("multipart-unfinished", body=_multipart(b"text" * 50)[:-60], headers=_MULTIPART),
    Shape("multipart-malformed", body=_multipart(b"text").replace(b"form-data; name=", b'"'), headers=_MULTIPART),
    Shape("multipart-no-boundary", body=_multipart(b"text"), headers=(("Content-Type", "multipart/form-data"),)),
    Shape(
        "multipart-cut-short", body=_multipart(pages.html(_SPOOLED)), headers=_MULTIPART, manner=Manner.LEAVES_IN_BODY
    ),
)

OVER_HTTP2 = (
    Shape("http2", protocol="http2"),
    Shape("http2-head", "HEAD", protocol="http2"),
    Shape("http2-cookies", headers=(("Cookie", "a=1"), ("Cookie", "b=2")), protocol="http2"),
    Shape("http2-body", sends_own_body=True, protocol="http2"),
    Shape("http2-body-empty", body=b"", protocol="http2"),
    Shape("http2-body-without-length", sends_own_body=True, chunk_bytes=100, protocol="http2"),
    Shape("http2-multipart-large", body=_multipart(pages.html(_SPOOLED)), headers=_MULTIPART, protocol="http2"),
)
