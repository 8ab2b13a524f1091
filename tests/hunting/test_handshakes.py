"""Over TLS plain requests make full handshakes. Once they are clean, the other trials go over to resumed sessions."""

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


@pytest.fixture
def hunt_tls(hunt, tmp_path, tls):
    """hunt_tls(location, operations, *flags) gives the report of a hunt with the handshake module."""

    def hunt_tls(location, operations, *flags, http=BOTH):
        (tmp_path / "a.conf").write_text(support.conf(location, http=http, listen="ssl", server=tls["server"]))
        named = [word for operation in operations for word in ("--op", operation)]
        return hunt("a.conf", "--load", compiled("handshake", "-O2"), *named, *flags).report

    return hunt_tls


def test_only_a_trial_after_the_plain_one_resumes_sessions(hunt_tls):
    report = hunt_tls("handshake resumed;", ["get", "post"], "--ops", "40", "--settle", "100", "--no-trace")
    assert [(one["operation"], one["gauge"]) for one in report["findings"]] == [("post", "heap_chunks")]


@weekly
@pytest.mark.parametrize(
    ("kind", "operation", "http"),
    [
        ("full", "post", BOTH),
        ("resumed", "abort", BOTH),
        ("resumed", "post", ONLY_1_3),
        ("resumed", "post", BOTH + BY_ID),
    ],
)
def test_a_leak_in_only_one_kind_of_handshake_is_found_and_traced(hunt_tls, kind, operation, http):
    report = hunt_tls(f"handshake {kind};", ["get", operation], "--ops", "80", "--settle", "200", http=http)
    assert "LEAK" in blamed_marks(report, "handshake")


@pytest.mark.parametrize("operation", ["get", pytest.param("post", marks=weekly)])
def test_a_leak_as_rare_as_the_verdict_rules_out_is_found_in_full_handshakes(serve_tls, operation):
    with serve_tls("handshake full; handshake_one_in 26;", load=[compiled("handshake", "-O2")]) as server:
        report = proberlib.hunt(server, operation, ops=80, settle=200, check=False, trace=False)
    assert [finding.gauge for finding in report.findings] == ["heap_chunks"]


@weekly
def test_a_leak_on_one_resumed_connection_in_100_is_found_at_its_true_rate(hunt_tls):
    report = hunt_tls("handshake resumed; handshake_one_in 100;", ["get", "post"], "--no-trace")
    [finding] = report["findings"]
    assert finding["per_op"] == pytest.approx(0.01, rel=0.2)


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
    assert {claim.unit: claim.one_in for claim in report.claims} == {"request": 150}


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
