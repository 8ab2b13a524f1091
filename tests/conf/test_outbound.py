import pytest

from proberlib.conf import hazards, outbound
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
