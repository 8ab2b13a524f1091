import itertools
import re

import pytest

from proberlib.conf import hazards, outbound, production
from tests.conf.confs import parsed

PORTS = {"http": 1, "fastcgi": 2, "memcached": 3, "echo": 4, "udp": 5, "uwsgi": 6}


def redirected(text):
    conf = parsed(text)
    outbound.redirect(conf, PORTS.get)
    assert list(hazards.ways_out(conf)) == []
    return [" ".join([d.name, *d.arguments]).replace("127.0.0.1", "") for d in conf.walk() if d.body is None]


@pytest.mark.parametrize(
    ("written", "becomes"),
    [
        ("proxy_pass https://api.example/v1/", "proxy_pass https://:1/v1/"),
        ("proxy_pass http://[2001:db8::1]:81$request_uri", "proxy_pass http://:1$request_uri"),
        ("proxy_pass http://unix:/run/a.sock:/x", "proxy_pass http://:1/x"),
        ("proxy_pass http://api.example/$1?to=http://b", "proxy_pass http://:1/$1?to=http://b"),
        ("proxy_pass $scheme://$host", "proxy_pass http://:1$request_uri"),
        ("proxy_pass http://api$1", "proxy_pass http://:1$request_uri"),
        ("proxy_pass $url", "proxy_pass http://:1$request_uri"),
        ("proxy_pass http://api.example$is_args$args", "proxy_pass http://:1$is_args$args"),
        ("fastcgi_pass unix:/run/php.sock", "fastcgi_pass :2"),
        ("fastcgi_pass $pool", "fastcgi_pass :2"),
        ("uwsgi_pass suwsgi://app.example:1", "uwsgi_pass suwsgi://:6"),
        ("memc_pass cache.example:11211", "memc_pass :3"),
        ("grpc_pass grpcs://rpc.example", "grpc_pass grpcs://:1"),
        ("upload_pass @after", "upload_pass @after"),
        ("resolver 192.0.2.1 192.0.2.2 valid=5s", "resolver :5 valid=5s"),
        ("access_log syslog:tag=a,server=unix:/dev/log main", "access_log syslog:server=:5,tag=a main"),
        ("ssl_stapling on", "ssl_stapling off"),
        ("return 301 https://www.example", "return 301 https://www.example"),
    ],
)
def test_each_target_becomes_a_stand_in_for_its_protocol(written, becomes):
    assert redirected(f"http {{ server {{ location / {{ if ($a) {{ {written}; }} }} }} }}") == [becomes]


def test_an_upstream_block_is_kept_and_its_servers_move():
    text = """
        http {
            upstream php { server a.example weight=2 resolve; server unix:/s backup; } upstream unused { state /f; }
            fastcgi_pass PHP; proxy_pass http://php/x;
        }
        stream { upstream php { server b.example:1; } proxy_pass php; proxy_pass c.example:2; }
    """
    assert redirected(text) == [
        *("server :2 weight=2", "server :2 backup", "server :1", "fastcgi_pass PHP", "proxy_pass http://:1/x"),
        *("server :4", "proxy_pass php", "proxy_pass :4"),
    ]


@pytest.mark.parametrize(
    "text", ["access_by_lua_file a.lua;", "js_import a.js;", "foo_server 192.0.2.1:1;", "foo_url redis://a.example;"]
)
def test_scripts_and_unknown_addresses_are_ways_out(text):
    assert [way.name for way in hazards.ways_out(parsed(f"http {{ gzip on; {text} }}"))] == text.split()[:1]


def leads(text, *, follows=True):
    """The targets of the passes, upstream servers and maps, once the listeners have the ports 101, 102 and so on."""
    conf = parsed(text)
    production.move_listeners(conf, itertools.count(101))
    outbound.redirect(conf, PORTS.get, follows=follows)
    assert list(hazards.ways_out(conf)) == []
    named = [d for d in conf.walk() if d.name.endswith("pass") or (d.name == "server" and d.body is None)]
    return [d.first.replace("127.0.0.1", "") for d in named]


def sorted_to(text, value):
    """What the map that we add makes of a target."""
    conf = parsed(text)
    production.move_listeners(conf, itertools.count(101))
    outbound.redirect(conf, PORTS.get)
    _, *lines, default = list(conf.walk("map"))[-1].children()
    for line in lines:
        if found := re.search(line.name[2:], value, re.IGNORECASE):
            return found.expand(re.sub(r"\$(\d)", r"\\g<\1>", line.first)).replace("127.0.0.1", "")
    return default.first.replace("127.0.0.1", "")


@pytest.mark.parametrize(
    ("value", "becomes"),
    [
        ("http://app", "http://app"),
        ("https://APP/a?b", "https://APP/a?b"),
        ("http://app?b", "http://app?b"),
        ("http://app.example/", "http://:1$request_uri"),
        ("http://app:81", "http://:1$request_uri"),
        ("http://php", "http://:1$request_uri"),
        ("http://192.0.2.1/app", "http://:1$request_uri"),
        ("http://localhost:81/a", "http://:102/a"),
        ("http://localhost:811", "http://:1$request_uri"),
        ("http://unix:/run/b.sock:/a", "http://:103/a"),
    ],
)
def test_a_target_in_a_variable_is_sorted_at_run_time(value, becomes):
    text = """http {
        upstream app { server a; } upstream php { server b; }
        map $uri $host_ { /a localhost:81; /b unix:/run/b.sock:; }
        server { set $to http://$host_; location /a { proxy_pass $to; } location /b { fastcgi_pass php; } }
        server { listen 81; } server { listen unix:/run/b.sock; }
    }"""
    assert sorted_to(text, value) == becomes


def test_an_upstream_speaks_the_protocol_of_the_pass_whose_variable_names_it():
    text = """http {
        upstream app { server a; } upstream php { server b; } upstream computed { server c; }
        map $uri $pool { default php; }
        server { location /b { fastcgi_pass $pool; } location /a { set $u app; proxy_pass http://$u; } }
    }"""
    assert leads(text)[:3] == [":1", ":2", ":1"]
    assert leads(text.replace("fastcgi_pass $pool", "set $u php; fastcgi_pass $u"))[:2] == [":1", ":2"]


@pytest.mark.parametrize(
    ("listen", "written", "becomes"),
    [
        ("listen 81", "proxy_pass http://127.0.0.1:81/a", "http://:102/a"),
        ("listen 127.0.0.1:81", "proxy_pass http://localhost:81", "http://:102"),
        ("listen [::]:81", "grpc_pass [::1]:81", ":102"),
        ("listen 10.0.0.1:81", "proxy_pass http://10.0.0.1:81", "http://:102"),
        ("listen 443 ssl", "proxy_pass https://127.0.0.1", "https://:102"),
        ("", "proxy_pass http://127.0.0.1$request_uri", "http://:102$request_uri"),
        ("listen unix:/run/A.sock", "proxy_pass http://unix:/run/A.sock:/a", "http://:102/a"),
        ("listen 10.0.0.1:81", "proxy_pass http://127.0.0.1:81", "http://:1"),
        ("listen 81", "proxy_pass http://10.0.0.2:81", "http://:1"),
        ("listen 81", "proxy_pass http://127.0.0.1:82", "http://:1"),
        ("listen 81", "fastcgi_pass 127.0.0.1:81", ":2"),
        ("listen 443 quic", "proxy_pass http://127.0.0.1", "http://:1"),
    ],
)
def test_a_pass_follows_a_server_of_the_conf(listen, written, becomes):
    text = f"http {{ server {{ listen 8; location / {{ {written}; }} }} server {{ {listen or 'gzip on'}; }} }}"
    assert leads(text) == [becomes]


def test_a_name_that_chooses_the_server_is_still_sent():
    text = "http { server { location / { proxy_pass http://b.example/a; } } server { server_name b.example; } }"
    assert leads(text) == ["http://b.example/a", ":101"]
    assert leads(text, follows=False) == ["http://:1/a"]


@pytest.mark.parametrize(
    ("first", "second", "become"),
    [
        ("location / { proxy_pass http://localhost:81; }", "", ["http://:1"]),
        ("location /a/ { proxy_pass http://localhost:81/b/; }", "", ["http://:101/b/"]),
        ("location / { proxy_pass http://localhost:81/b/; } location /b/ { }", "", ["http://:101/b/"]),
        ("location / { proxy_pass http://localhost:81/b/; }", "", ["http://:1/b/"]),
        ("location ~ a { proxy_pass http://localhost:81/b/; }", "", ["http://:1/b/"]),
        (
            "location / { proxy_pass http://localhost:82; }",
            "location / { proxy_pass http://localhost:81; }",
            ["http://:102", "http://:1"],
        ),
        (
            "location /a { proxy_pass http://localhost:82; }",
            "location /b { proxy_pass http://localhost:81; }",
            ["http://:102", "http://:101"],
        ),
    ],
)
def test_no_request_goes_round_in_a_circle(first, second, become):
    assert leads(f"http {{ server {{ listen 81; {first} }} server {{ listen 82; {second} }} }}") == become


def test_streams_lead_to_the_confs_servers_too():
    text = """
        http {
            upstream both { server 127.0.0.1:81; server 127.0.0.1:82; }
            server { listen 81; location / { proxy_pass http://both; } }
            server { listen 83; }
        }
        stream {
            server { listen 82; proxy_pass far.example:1; }
            server { listen 84; proxy_pass 127.0.0.1:83; }
            server { listen 85; pass 192.0.2.1:83; }
        }
    """
    assert leads(text) == [":1", ":103", "http://both", ":1", ":102", ":102"]
    assert leads(text, follows=False) == [":1", ":1", "http://both", ":4", ":4", ":102"]


def test_malformed_directives_are_left_for_nginx_to_name():
    text = "http { map { } upstream; server { listen; location { proxy_pass; } } server { } } stream { pass; }"
    assert leads(text) == ["", ""]


@pytest.mark.parametrize(("port", "is_overruled"), [(81, False), (82, True)])
def test_a_balancers_peer_becomes_the_stand_in_unless_it_is_a_server_of_the_conf(port, is_overruled):
    balancer = f'balancer_by_lua_block {{ choose("127.0.0.1", {port}) }}'
    conf = parsed(f"http {{ upstream app {{ server 0.0.0.1; {balancer} }} server {{ listen 81; }} }}")
    outbound.redirect(conf, PORTS.get)
    assert ('set_current_peer("127.0.0.1", 1)' in next(conf.walk("balancer_by_lua_block")).script) == is_overruled
