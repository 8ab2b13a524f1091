"""The fake upstreams that start with a server."""

import socket
from dataclasses import replace

import pytest

from proberlib.errors import UsageError
from proberlib.server.boot import boot
from proberlib.server.spec import ServerSpec
from proberlib.settings import Settings
from tests import support

AT = "127.0.0.1:@BACKEND_PORT@"


def spec(text, backend=None, load=(), **changes):
    support.skip_if_modules_cannot_load(*load)
    settings = Settings.from_environment(backend=backend, load=load)
    return replace(ServerSpec.from_settings(settings), conf_text=text, **changes)


def test_each_placeholder_gets_the_protocol_that_is_spoken_there():
    text = support.conf(
        "proxy_pass http://localhost:@BACKEND_PORT@;",
        http=f"upstream php {{ server {AT}; }} map $uri $port {{ default @BACKEND_PORT@; }}",
        server=f"""
            location /php {{ fastcgi_pass php; fastcgi_param REQUEST_METHOD GET; }}
            location /cache {{ set $memcached_key $uri; memcached_pass {AT}; }}
            location /mapped {{ proxy_pass http://127.0.0.1:$port; }}""",
    )
    with boot(spec(text)) as server:
        assert [server.get(path).body for path in ("/", "/php", "/cache", "/mapped")] == [b"ok\n"] * 4
        backends = server.backends.running
        commands = {name: backend.activity().commands for name, backend in backends.items()}
        assert commands == {"http": 2, "fastcgi": 1, "memcached": 1}
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", backends["http"].port))


def test_a_conf_without_the_placeholder_starts_nothing():
    with boot(spec(support.conf(main=f"# {AT}"))) as server:
        assert server.backends.running == {}


def test_a_real_confs_upstreams_can_be_pointed_at_fake_ones():
    text = support.conf("proxy_pass http://127.0.0.1:1;", server="location /php { fastcgi_pass 127.0.0.1:1; }")
    with boot(spec(text, redirects_outbound=True)) as server:
        assert [server.get(path).status for path in ("/", "/php")] == [200, 200]


def test_a_backend_that_nothing_would_reach_is_refused():
    with pytest.raises(UsageError, match="--backend would go unused"):
        boot(spec(support.conf(), "redis"))
