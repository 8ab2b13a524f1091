"""Each protocol and each of its operations, with a planted leak and its healthy twin."""

import pytest

import proberlib
from proberlib.upstream.fake import Backend
from proberlib.upstream.script import plain_script
from tests import support
from tests.support import weekly

QUICK = {"ops": 30, "settle": 40, "trace": False, "check": False}
STREAM = support.MODULES / "ngx_stream_module.so"
NCHAN = support.MODULES / "ngx_nchan_module.so"


def verdicts(server, operation, **options):
    """By way. The operation must have applied."""
    report = proberlib.hunt(server, operation, **{**QUICK, **options})
    assert report.trials, report.not_run
    return {trial.way: trial.reason or trial.verdict for trial in report.trials}


def leaking(server, operation, **options):
    found = verdicts(server, operation, **options)
    assert set(found.values()) <= {"clean", "leak"}, found
    return [way or operation for way, verdict in found.items() if verdict == "leak"]


def reason_not_run(server, operation, **options):
    return proberlib.hunt(server, operation, **QUICK, **options).not_run[0].reason


def locations(**bodies):
    return " ".join(f"location /{name} {{ {body} }}" for name, body in bodies.items())


@pytest.fixture(scope="module")
def upstream():
    backends = {protocol: Backend(plain_script(protocol)) for protocol in ("echo", "http")}
    yield {protocol: f"127.0.0.1:{backend.port}" for protocol, backend in backends.items()}
    for backend in backends.values():
        backend.close()


@pytest.fixture
def serve_on(serve, tls):
    def start(listen, location=support.OK, server="", **parts):
        return serve(location, listen=listen, server=server + tls["server"] * ("ssl" in listen), **parts)

    return start


@pytest.fixture
def serve_stream(tmp_path):
    def start(directives, listen=""):
        support.skip_if_modules_cannot_load(STREAM)
        conf = tmp_path / "stream.conf"
        conf.write_text(f"@LOAD@ events {{}} stream {{ server {{ listen 127.0.0.1:@PORT@ {listen}; {directives} }} }}")
        return proberlib.Server.start(conf, load=[STREAM, support.LEAKY_STREAM])

    return start


@pytest.mark.parametrize(
    ("listen", "by_get", "by_request"),
    [
        ("", "HTTP/1.1", "HTTP/1.1"),
        ("http2", "HTTP/", "HTTP/2.0"),
        ("ssl http2", "HTTP/1.1", "HTTP/2.0"),
        ("proxy_protocol", "HTTP/1.1", "HTTP/1.1"),
        ("ssl http2 proxy_protocol", "HTTP/1.1", "HTTP/2.0"),
    ],
)
def test_the_listener_chooses_the_protocol(serve_on, listen, by_get, by_request):
    said = "$server_protocol $request_method $request_uri $host $http_x $content_length"
    server = serve_on(listen, f'add_header Seen "$ssl_server_name/$proxy_protocol_addr"; return 200 "{said}";')
    assert server.get().content.startswith(by_get.encode())
    response = server.request("PUT", "/a?b", headers={"X": "1"}, body="é", host="shop.example")
    assert (response.status, response.content.decode()) == (200, f"{by_request} PUT /a?b shop.example 1 2")
    assert response.header("seen") == f"{'shop.example' * ('ssl' in listen)}/{'127.0.0.1' * ('proxy' in listen)}"
    assert server.request("HEAD").body == b""


def test_http2_carries_bodies_beyond_its_windows_and_a_reply_after_goaway(serve_on):
    echo = "client_body_buffer_size 1m; echo_read_request_body; echo_request_body;"
    server = serve_on("http2", echo, http="keepalive_requests 1;", load=[support.MODULES / "ngx_http_echo_module.so"])
    body = bytes(range(256)) * 1200
    assert server.request("POST", body=body).content == body


@pytest.mark.parametrize("listen", ["http2", weekly("ssl http2 proxy_protocol")])
def test_the_ordinary_operations_over_http2(serve_on, listen):
    planted = {
        "get": "leak malloc;",
        "post": "leak malloc on=post;",
        "keepalive": "leak malloc on=keepalive;",
        "abort": "leak malloc on=abort;",
    }
    only_http2 = "if ($server_protocol != HTTP/2.0) { return 200; }"
    server = serve_on(listen, "leak none;", locations(**{name: only_http2 + leak for name, leak in planted.items()}))
    for operation in planted:
        assert (leaking(server, operation), leaking(server, operation, path=f"/{operation}")) == ([], [operation])


def test_http1_is_still_hunted_on_a_listener_that_takes_both(serve_on):
    server = serve_on("ssl http2", "if ($server_protocol = HTTP/2.0) { return 200; } leak malloc on=keepalive;")
    assert leaking(server, "keepalive") == ["keepalive"]


@pytest.mark.parametrize(
    ("location", "ways"),
    [
        ("leak none;", []),
        weekly("leak none delay=5;", []),
        ("leak second_stream delay=1;", ["streams", "resets"]),
        weekly("leak reset_before_body;", ["resets"]),
        ("leak reset_in_body;", ["resets"]),
        weekly("leak reset_in_handler delay=10;", ["resets"]),
        weekly("leak reset_in_reply;", ["resets"]),
    ],
)
def test_many_streams_and_a_reset_at_each_stage(serve_on, location, ways):
    assert leaking(serve_on("http2", location), "http2") == ways


def test_a_malformed_header_reaches_the_error_path(serve_on):
    server = serve_on("ssl http2", "leak none;", "error_page 400 /bad;" + locations(bad="leak malloc;"))
    assert leaking(server, "http2") == ["malformed"]


@pytest.mark.parametrize(
    ("moment", "operations"),
    [("none", []), ("session", ["get", "abort"]), ("abort", ["abort"]), ("message", ["keepalive"])],
)
def test_stream_sessions_aborts_and_messages(serve_stream, upstream, moment, operations):
    with serve_stream(f"leak_on {moment}; proxy_pass {upstream['echo']};") as server:
        assert [name for name in ("get", "keepalive", "abort") if leaking(server, name)] == operations


def test_a_stream_reply_is_an_echo_an_http_response_or_what_comes_first(serve_stream, upstream, tls):
    with serve_stream(f"{tls['server']} proxy_pass {upstream['echo']};", "ssl proxy_protocol") as server:
        assert server.request(body=bytes(50_000)).raw == bytes(50_000)
    with serve_stream(f"proxy_pass {upstream['http']};") as server:
        assert server.get().content == b"ok\n"
    with serve_stream("return hello;") as server:
        assert server.get().raw == b"hello"
        assert "ends each session" in reason_not_run(server, "keepalive")
    with serve_stream("deny all; return hello;") as server:
        assert "never answered" in verdicts(server, "get")[""]


@pytest.mark.parametrize("listen", ["", weekly("http2")])
def test_clients_that_wait_and_leave(serve_on, listen):
    planted = locations(leaks="leak malloc on=abort delay=60000;", now=support.OK)
    server = serve_on(listen, "leak none delay=60000;", planted, env={"PROBER_PROBE_TIMEOUT": "0.5"})
    assert "use --op hold" in verdicts(server, "get")[""]
    assert (leaking(server, "hold"), leaking(server, "hold", path="/leaks")) == ([], ["hold"])
    assert "200, comes at once" in reason_not_run(server, "hold", path="/now")


@pytest.mark.parametrize(
    ("moment", "ways"),
    [("none", []), ("message", ["messages", "close", "abort"]), ("close", ["close"]), ("abort", ["abort"])],
)
def test_a_websocket_at_each_moment(serve, moment, ways):
    assert leaking(serve(f"leaky_websocket {moment};"), "websocket") == ways


def test_a_proxied_websocket_is_clean_and_a_plain_location_has_none(serve_on, upstream):
    upgrade = "proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;"
    server = serve_on("ssl http2", f"{upgrade} proxy_pass http://{upstream['http']};", locations(plain=support.OK))
    assert leaking(server, "websocket") == []
    assert "answered with 200, not 101" in reason_not_run(server, "websocket", path="/plain")


@pytest.mark.parametrize("listen", ["", weekly("http2")])
def test_a_leak_that_needs_clients_during_the_reload(serve_on, listen):
    server = serve_on(listen, "leak none;", locations(leaks="leak slab_while_exiting;"), http="leaky_zone z 1m;")
    assert leaking(server, "busy-reload") == []
    assert leaking(server, "busy-reload", path="/leaks") == ["busy-reload"]


@pytest.mark.weekly
def test_nchan_subscribers_are_clean(serve, tmp_path):
    # nchan makes this folder whatever the conf says, so the copy names one in the prefix.
    module = tmp_path / NCHAN.name
    module.write_bytes(NCHAN.read_bytes().replace(b"/var/lib/nginx/body", b"nchan-message-files"))
    server = serve("nchan_subscriber; nchan_channel_id a;", load=[module])
    assert (leaking(server, "hold"), leaking(server, "websocket")) == ([], [])
