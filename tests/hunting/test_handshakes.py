"""Over TLS a trial begins with full handshakes, and resumes sessions once those have shown no growth."""

import pytest

import proberlib
from proberlib.conf.certificate import KeyType, throwaway_certificate
from proberlib.hunting.operations.handshakes import handshakes_with
from proberlib.server.server import target_of
from proberlib.traffic.dial import ask
from proberlib.traffic.request import Request
from tests import support
from tests.modules import compiled
from tests.modules.marks import blamed_marks

weekly = pytest.mark.weekly
BOTH = "ssl_protocols TLSv1.2 TLSv1.3;"
ONLY_1_3 = "ssl_protocols TLSv1.3;"
BY_ID = "ssl_session_tickets off; ssl_session_cache shared:sessions:1m;"


@pytest.fixture
def serve_tls(tmp_path):
    """serve_tls(location) starts a server with an RSA certificate."""
    (pem := tmp_path / "rsa.pem").write_bytes(throwaway_certificate(KeyType.RSA))

    def serve_tls(location, http=BOTH, listen="ssl", load=()):
        http += f"ssl_certificate {pem}; ssl_certificate_key {pem};"
        (tmp_path / "a.conf").write_text(support.conf(location, http=http, listen=listen))
        return proberlib.Server.start(tmp_path / "a.conf", load=load)

    return serve_tls


@pytest.mark.parametrize(
    ("kind", "operation", "http"),
    [
        ("full", "get", BOTH),
        ("resumed", "get", BOTH),
        pytest.param("full", "abort", BOTH, marks=weekly),
        pytest.param("resumed", "abort", BOTH, marks=weekly),
        pytest.param("resumed", "post", ONLY_1_3, marks=weekly),
        pytest.param("resumed", "get", BOTH + BY_ID, marks=weekly),
    ],
)
def test_a_leak_in_only_one_kind_of_handshake_is_found(serve_tls, kind, operation, http):
    with serve_tls(f"handshake {kind};", http, load=[compiled("handshake", "-O2")]) as server:
        report = proberlib.hunt(server, operation, ops=80, settle=200, check=False, trace=False)
    assert [finding.gauge for finding in report.findings] == ["heap_chunks"]


@weekly
@pytest.mark.parametrize("kind", ["full", "resumed"])
def test_the_tracer_makes_the_kind_of_handshake_that_leaks(serve_tls, kind):
    with serve_tls(f"handshake {kind};", load=[compiled("handshake", "-O2")]) as server:
        [cause] = proberlib.hunt(server, "get", ops=80, settle=200, check=False).causes
    assert "handshake_handler" in [frame.function for frame in cause.stack]


@weekly
def test_a_call_that_a_module_makes_within_a_handshake_is_made_to_fail(hunt, tmp_path, tls):
    server = tls["server"].replace("cert.pem", "cert.pem$handshake_variable")
    (tmp_path / "a.conf").write_text(support.conf("return 200;", listen="ssl", server=server))
    done = hunt("a.conf", "--load", compiled("handshake", "-O2"), "--op", "faults")
    assert "UNCHECKED" in blamed_marks(done.report, "handshake"), done.stdout


@weekly
def test_a_cache_that_full_handshakes_fill_is_no_leak(serve_tls):
    with serve_tls("handshake full 40;", load=[compiled("handshake", "-O2")]) as server:
        report = proberlib.hunt(server, "get", ops=200, settle=200)
    assert {claim.unit: claim.one_in for claim in report.claims} == {"request": 150, "full TLS handshake": 50}


@pytest.mark.parametrize(
    ("http", "listen", "usual"),
    [
        (BOTH, "ssl", "TLSv1.2 r"),
        (BOTH + BY_ID, "ssl http2", "TLSv1.2 r"),
        (ONLY_1_3, "ssl", "TLSv1.3 r"),
        (BOTH + "ssl_session_tickets off;", "ssl", "TLSv1.3 ."),
        (BOTH + "map $ssl_protocol $is_old { TLSv1.2 1; }", "ssl", "TLSv1.3 r"),
    ],
)
def test_a_handshake_is_the_shortest_that_the_server_allows(serve_tls, http, listen, usual):
    with serve_tls('add_header Handshake "$ssl_protocol $ssl_session_reused"; return 200;', http, listen) as server:
        target = target_of(server)
        full, resumed = handshakes_with(target, target.endpoint, [])
        replies = [ask(endpoint, Request(), target.timeout) for endpoint in [*[resumed] * 12, full]]
    assert {reply.status for reply in replies} == {200}
    assert [reply.header("handshake") for reply in replies[-3:]] == [usual, usual, "TLSv1.3 ."]
