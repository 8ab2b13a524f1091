"""In a real conf, a request runs the code that it would run in production. Each planted leak lies on such a way."""

import pytest

from proberlib.conf.syntax import quote
from proberlib.server.binary import nginx_at
from tests import support
from tests.conf.test_examples import FORMS
from tests.support import weekly

QUICK = ("--ops", "20", "--settle", "60", "--no-trace")
LOAD = ("--load", support.LEAKY)
LUA = ("--load", support.LUA["load"][0], "--load", support.LUA["load"][1])
STREAM = ("--load", support.MODULES / "ngx_stream_module.so")
# Only the first server sends this header, so no request of the hunt's own finds the leak.
INNER = "location / { if ($http_x_front = '') { return 204; } leak malloc; }"
FRONT = "proxy_set_header X-Front 1;"


@pytest.fixture
def hunt_conf(hunt, tmp_path):
    def hunt_conf(http, *flags, op="get", main=""):
        (tmp_path / "nginx.conf").write_text(f"events {{}}\nhttp {{\n{http}\n}}\n{main}")
        return hunt("nginx.conf", "--op", op, *QUICK, *flags, env=support.WITH_LIBRARIES)

    return hunt_conf


def leaking(done):
    return sorted({finding["path"] for finding in done.report["findings"]})


def statuses(done):
    return [row.get("reason") or set(row["statuses"]) for row in done.report["coverage"]]


@pytest.mark.weekly
def test_a_target_in_a_variable_goes_through_the_balancer(hunt_conf):
    http = f"""
        {support.LUA["http"]} init_by_lua_block {{ kept = {{}} }}
        upstream app {{
            server 0.0.0.1;
            balancer_by_lua_block {{
                kept[#kept + 1] = io.open("/dev/null")
                require("ngx.balancer").set_current_peer("192.0.2.1", 8080) -- There is no such host here.
            }}
        }}
        map $uri $url {{ default http://app/x; }}
        server {{
            location = /set {{ set $u app; proxy_pass http://$u; }}
            location = /map {{ proxy_pass $url; }}
            location = /elsewhere {{ set $u 192.0.2.1; proxy_pass http://$u; }}
        }}"""
    done = hunt_conf(http, *LUA)
    assert (leaking(done), statuses(done)) == (["/map", "/set"], [{"200"}] * 3), done.stdout


@pytest.mark.weekly
def test_other_passes_with_variables_use_their_upstream_block_too(hunt_conf):
    """Only the block says that its server is down."""
    passes = ["proxy_pass http://web$is_args$args", "grpc_pass grpc://$u", "fastcgi_pass $p", "fastcgi_pass $p:1"]
    locations = "".join(f"location = /{number} {{ {text}; }}" for number, text in enumerate(passes))
    upstreams = "upstream web { server a:1 down; } upstream php { server b:1 down; }"
    done = hunt_conf(f"{upstreams} server {{ set $u web; set $p php; {locations} }}", "--expect-status", "502")
    assert statuses(done) == [{"502"}, {"502"}, {"502"}, {"200"}], done.stdout


@pytest.mark.parametrize(
    ("inner", "front"),
    [
        ("listen unix:/run/inner.sock;", "proxy_pass http://inner;"),
        weekly("server_name b.example;", "proxy_pass http://b.example;"),
        weekly("listen 127.0.0.1:8081;", "set $port 8081; proxy_pass http://127.0.0.1:$port;"),
    ],
)
def test_a_pass_to_another_server_of_the_conf_gets_there(hunt_conf, inner, front):
    http = f"""
        upstream inner {{ server unix:/run/inner.sock; }}
        server {{ location = /front {{ {FRONT} {front} }} }}
        server {{ {inner} {INNER} }}"""
    done = hunt_conf(http, *LOAD)
    assert leaking(done) == ["/front"], done.stdout
    assert statuses(done) == [{"200"}, {"200", "204"}]


@pytest.mark.weekly
def test_a_stream_gets_to_an_http_server_through_its_upstream_block(hunt_conf):
    stream = "stream { upstream web { server 127.0.0.1:81; } server { listen 82; set $u web; proxy_pass $u; } }"
    # The hunt's own requests to that server have its name.
    location = "location / { if ($host = b.example) { return 204; } leak malloc; }"
    done = hunt_conf(f"server {{ listen 81; server_name b.example; {location} }}", *LOAD, *STREAM, main=stream)
    assert leaking(done) == ["stream 82"], done.stdout


@pytest.mark.weekly
def test_a_pass_that_would_come_back_gets_the_fake_upstream(hunt_conf):
    servers = [f"server {{ listen {a}; location / {{ proxy_pass http://localhost:{b}; }} }}" for a, b in ("12", "21")]
    done = hunt_conf("".join(servers))
    assert (done.returncode, statuses(done)) == (0, [{"200"}] * 2), done.stdout


def ways(done, verdict):
    return {trial["way"] for trial in done.report["operations"] if trial["verdict"] == verdict}


@pytest.mark.weekly
@pytest.mark.parametrize("front", ["proxy_pass http://127.0.0.1:81", "grpc_pass rpc.example:1"])
def test_the_upstream_misbehaves_in_place_of_a_server_of_the_conf_and_of_a_grpc_server(hunt_conf, front):
    pages = "location @late { leak malloc; } location @down { return 202; }"
    failing = f"error_page 504 = @late; error_page 502 = @down; }} {pages}"
    http = f"server {{ location / {{ {front}; {failing} }} server {{ listen 81; return 204; }}"
    done = hunt_conf(http, *LOAD, "--ops", "12", "--settle", "30", op="upstream")
    assert (ways(done, "leak") - {"stall-in-body"}, ways(done, "inconclusive")) == ({"stall"}, set()), done.stdout
    assert len(ways(done, "clean")) >= 10
    if "grpc" in front:
        assert "202" in statuses(done)[2]


@pytest.mark.parametrize("flags", ["ssl", ""])
def test_each_server_is_asked_in_the_protocols_that_it_speaks(hunt_conf, flags):
    if not nginx_at(support.NGINX).is_at_least(1, 25, 1):
        pytest.skip("the directive `http2` came with nginx 1.25.1")
    answer = "location / { if ($http2) { return 202; } return 201; }"
    first, second = ("off", "on") if flags else ("on", "off")
    http = f"""
        ssl_certificate none; ssl_certificate_key none;
        server {{ listen 1 {flags}; http2 {first}; {answer} }}
        server {{ listen 1 {flags}; server_name b.example; http2 {second}; {answer} }}"""
    spoken = {"on": {"201", "202"}, "off": {"201"}}
    assert statuses(hunt_conf(http)) == [spoken[first], spoken[second]]


@pytest.mark.parametrize("target", ["127.0.0.1:81", "$to"])
def test_a_stream_hands_its_connection_to_the_listener_that_moved(hunt, tmp_path, target):
    if not nginx_at(support.NGINX).is_at_least(1, 25, 5):
        pytest.skip("the directive `pass` came with nginx 1.25.5")
    stream = f"stream {{ server {{ listen 82; set $to 127.0.0.1:81; pass {target}; }} }}"
    http = "http { server { listen 81; return 204; } }"
    (tmp_path / "nginx.conf").write_text(f"load_module modules/ngx_stream_module.so; events {{}} {http} {stream}")
    done = hunt("nginx.conf", "--op", "get", *QUICK)
    assert (done.returncode, statuses(done)) == (0, [{"204"}] * 2), done.stdout


@pytest.mark.weekly
def test_each_form_of_an_expression_is_reached(hunt_conf):
    locations = [f"location ~ {quote(f'^/{n}/{form}')} {{ return {210 + n}; }}" for n, form in enumerate(FORMS)]
    leak = r'location ~ "^/\p{L}+/\K\Qa+b\E[[:word:]]$" { leak malloc; }'
    done = hunt_conf(f"server {{ {' '.join(locations)} {leak} }}", *LOAD)
    assert statuses(done)[:-1] == [{str(210 + n)} for n in range(len(FORMS))], done.stdout
    assert leaking(done) == ["/a/a+ba"]


def test_a_leak_behind_a_gate_or_in_an_upstreams_download_is_found(hunt_conf):
    server = """
        location = /office { allow 192.0.2.0/24; deny all; leak malloc; }
        location = /staff { auth_basic staff; auth_basic_user_file /absent; leak malloc; }
        location = /app { proxy_pass http://app.example; }
        location = /download { internal; leak malloc; }"""
    done = hunt_conf(f"server {{ {server} }}", *LOAD)
    assert leaking(done) == ["/app to /download", "/office", "/staff"], done.stdout


def test_what_no_request_can_reach_has_its_reason(hunt_conf):
    server = """
        location = /a { proxy_pass http://app.example; error_page 502 = @down; }
        location @down { return 204; }
        location @unused { return 204; }
        location ~ ^/a$ { return 204; }"""
    _, down, unused, hidden = statuses(hunt_conf(f"server {{ {server} }}"))
    assert ("--op upstream" in down, "named" in unused, "goes to `location = /a`" in hidden) == (True, True, True)
