"""The directives that send and read, each against nginx and each with a variant that must fail."""

import hashlib
import re

import pytest

from proberlib.waiting import wait_until

HEAD = r"send GET / HTTP/1.1\r\nHost: a\r\n"
REST = r"send Connection: close\r\n\r\n"
POST = r"send POST /drain HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
PATIENT_POST = POST.replace("/drain", "/patient")
ONE_BYTE = r"Content-Length: 1\r\n\r\n; pause {}; send a"
TWO_BYTES = r"Content-Length: 2\r\n\r\n; send_slow 1 {}; send ab"
CHUNKS = r"Transfer-Encoding: chunked\r\n\r\n; send_slow_chunks {}; send 1\r\na\r\n0\r\n\r\n"
# Only a case that fails by running into the timeout gets a short one.
SAID_AT_THE_TIMEOUT = ("left the connection open", "no data and no close for 500 ms")
DIGEST = hashlib.sha256(b"ok\n").hexdigest()
LOCATIONS = """
    location /drain { leak none; client_body_timeout 150ms; }
    location /patient { leak none; }
    location /slow { leak none delay=60000; }
    location /late { leak none delay=150; }
    location /linger { keepalive_timeout 100ms; return 200; }
    location /drop { return 444; }
    location /empty { return 204; }
    location /who { return 200 "$remote_addr request $connection_requests"; }
    location /json { gzip on; gzip_types *; gzip_min_length 1; return 200 '{"b": 1.0, "a": [2]}'; }
    location /file { root @PREFIX@; }
    location /one_at_a_time { limit_conn peers 1; leak none delay=150; }
"""
HTTP = "limit_conn_zone $binary_remote_addr zone=peers:64k;"
GZIPPED = r"send GET /json HTTP/1.1\r\nHost: a\r\nAccept-Encoding: gzip\r\n"


@pytest.fixture
def rig(boot):
    return boot(LOCATIONS, http=HTTP)


# A case with a gap, what in that gap passes, what fails, and what the failure says.
@pytest.mark.parametrize(
    ("case", "good", "bad", "said"),
    [
        ("GET /; expect status={}", "200", "404", "expect status=404: have 200"),
        ("GET /{}; expect status=-1", "drop", "", "have 200"),
        ("GET /; error_code_like {}", "^2[[:digit:]]{2}$", "^[45]", "have 200"),
        ("GET /; expect body~{}", "ok", "OK", r'not in the 3 bytes "ok\n"'),
        ("GET /; expect_not body~{}", "OK", "ok", "found at byte 0"),
        ("GET /; expect body_sha256={}", DIGEST, DIGEST.upper(), "lower case"),
        ("GET /; expect header~{}", "CONTENT-length: 3", "Content-Length: 4", "no line"),
        ("GET /; expect_not header~{}", "X-None", "server:", 'found in "Server: nginx'),
        ("GET /; expect raw_response_headers_like~{}", "^HTTP/1.1 200.*close$", "^Server", "does not match"),
        (f"{GZIPPED}; {REST}; {{}}; gunzip; expect body~1.0", "dechunk", "#", "is dechunk missing?"),
        (f"{GZIPPED}; {REST}; {{}}; gunzip; dechunk; expect body~[2],", "json_sort", "#", "not in"),
        ("GET /json; {}", "json_sort", "gunzip", "does not say Content-Encoding"),
        ("GET /who; from {}; expect body~127.0.0.2 ", "127.0.0.2", "127.0.0.3", "127.0.0.3"),
        (f"{HEAD}X: ; repeat {{}} a; send \\r\\n; {REST}; expect status=200", "4000", "9000", "have 400"),
        *(
            ("{}; expect status=200", PATIENT_POST + body.format(1), POST + body.format(400), "")
            for body in (ONE_BYTE, TWO_BYTES, CHUNKS)
        ),
        (
            f"{HEAD}; {{}}",
            "shutdown 1; expect_close_within 4900",
            "expect_close_within 400",
            "left the connection open",
        ),
        ("GET /late; {}; expect status=-1", "shutdown 0", "#", "have 200"),
        ("GET /late; {}; expect status=-1", "shutdown 2", "#", "have 200"),
        (
            "KEEP /{}; expect status=200",
            "linger; expect_close_within 4900",
            "; expect_close_within 450",
            "left the connection open",
        ),
        ("GET /late; expect_close_within {}", "4900", "20", "closed later"),
        ("GET /{}", "slow; expect_idle 100", "; expect_idle 4900", "the server sent data"),
        ("GET /{}", "slow; expect_idle 100", "drop; expect_idle 4900", "the server closed"),
        ("{} /", "GET", "KEEP", "no data and no close for 500 ms"),
        ("block a; KEEP /empty; block b; GET /who; expect body~request {}", "2", "1", 'block "b": expect'),
        (f"block a; {GZIPPED}\\r\\n; expect status={{}}; block b; GET /; expect body~ok", "200", "5", 'block "a": '),
        ("block a; KEEP /{}; block b; GET /", "", "drop", 'block "b": not reached'),
        ("GET /one_at_a_time; {} 2; delta fds == 0; expect status=200", "#", "concurrent", "leg 2/2: expect"),
        ("GET /; concurrent 64; delta fds == 0; expect status={}", "200", "5", "concurrent leg 64/64: "),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_directive_and_its_control(rig, case, good, bad, said):
    assert rig.run(case.format(good), timeout_ms=30000).diagnostics == ""
    control = rig.run(case.format(bad), timeout_ms=500 if said in SAID_AT_THE_TIMEOUT else 30000)
    assert control.passed == [False]
    assert said in control.diagnostics


def access_log(rig, count):
    """The status and request time of each request but the probes, once there are `count`."""

    def entries():
        found = re.findall(r"^/(?!__probe)\S* (.*)", (rig.server.prefix / "logs/access.log").read_text(), re.M)
        return [tuple(map(float, entry.split())) for entry in found] if len(found) >= count else None

    return wait_until(entries, 5)


def test_abort_sends_only_its_first_bytes_and_then_a_reset(boot):
    rig = boot("location /drain { leak file on=abort; }", main="error_log logs/info.log info;")
    request = f"{POST}Content-Length: 4\\r\\n\\r\\n; pause 30; send abcd; delta fds == 0"
    length = len("POST /drain HTTP/1.1..Host: a..Connection: close..Content-Length: 4....")
    assert rig.run(request, f"{request}; abort 0", f"{request}; abort {length + 1}").passed == [True, True, False]
    assert "reset by peer" in (rig.server.prefix / "logs/info.log").read_text()


def test_hold_keeps_the_connection_open_for_its_time(rig):
    assert rig.run("GET /slow; hold 150; shutdown 1; delta fds == 0").passed == [True]
    [(status, seconds)] = access_log(rig, 1)
    assert status == 499
    assert seconds >= 0.1


def test_a_slow_reader_with_a_small_buffer_makes_nginx_wait(boot):
    rig = boot(LOCATIONS, http=HTTP, listen="sndbuf=4k")
    (rig.server.prefix / "file").write_bytes(body := bytes(range(256)) * 200)
    case = f"GET /file; expect body_sha256={hashlib.sha256(body).hexdigest()}"
    assert rig.run(f"{case}; so_rcvbuf 1024; recv_slow 512 3").passed == [True]
    [(_, seconds)] = access_log(rig, 1)
    assert seconds >= 0.1


def test_a_response_beyond_8_mib_fails(rig):
    (rig.server.prefix / "file").write_bytes(bytes(8 << 20))
    assert "longer than 8 MiB" in rig.run("GET /file").diagnostics


def test_tls_covers_every_connection(boot, tls):
    rig = boot(tls["server"] + LOCATIONS, http=HTTP, listen=tls["listen"])
    cases = [
        "GET /; expect body~ok; recv_slow 16 1",
        "KEEP /empty; shutdown 1; expect status=204",
        "GET /slow; expect_idle 50",
        "block a; KEEP /; block b; GET /who; expect body~request 2",
        "GET /; concurrent 3; expect body~ok; open_conns 3; probe fds_by_kind.socket >= 5; delta fds == 0",
    ]
    assert rig.run(*cases, tls=True).diagnostics == ""
    assert rig.run(cases[0]).passed == [False]
