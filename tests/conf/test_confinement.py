"""A conf booted on a real nginx: what it writes, where its errors go, and whose file they name."""

import os
import re

import pytest

import proberlib
from proberlib.conf import paths
from tests import support
from tests.conf.confs import parsed, write_files
from tests.scenario.drivers import PASS, RULE

WRITER = """\
pid LIVE/nginx.pid; lock_file LIVE/nginx.lock; error_log LIVE/error.log info; working_directory LIVE;
events {}
http {
    access_log LIVE/access.log;
    client_body_temp_path LIVE/body; client_body_in_file_only on;
    proxy_temp_path @PREFIX@/../../../../../..LIVE/proxy;
    proxy_cache_path LIVE/cache keys_zone=z:1m;
    include sites/*;
}
"""
SITE = """\
server {
    listen 127.0.0.1:@PORT@;
    root link;
    set $folder LIVE;
    access_log link/through-a-link.log; access_log $folder/by-variable.log; access_log LIVE/$host.log;
    access_log logs/$arg_name; access_log logs/kept.log; access_log ../../../../../..LIVE/relative.log;
    location /cached { proxy_pass http://unix:LIVE/app.sock:/; proxy_cache z; proxy_cache_valid 1m; }
    location /stored { proxy_pass http://unix:LIVE/app.sock; proxy_store on; error_log LIVE/location.log; }
    location /named { proxy_pass http://unix:LIVE/app.sock; proxy_store LIVE$uri; }
}
server { listen unix:LIVE/app.sock; return 200 app; }
"""


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def live(tmp_path):
    """The files of a server that is not ours, and a conf that names them."""
    folder = tmp_path / "live"
    write_files(folder, {"nginx.pid": "1\n", "access.log": "old\n", "error.log": "old\n", "cache/entry": "old"})
    (tmp_path / "link").symlink_to(folder)
    files = {"nginx.conf": WRITER, "sites/a": SITE}
    write_files(tmp_path, {name: text.replace("LIVE", str(folder)) for name, text in files.items()})
    return folder


def test_a_server_writes_nothing_outside_its_prefix(live, tmp_path):
    before = contents(tmp_path)
    with proberlib.Server.start(tmp_path / "nginx.conf") as server:
        for path in "/cached", "/stored", "/named":
            assert server.get(f"{path}?name=../../../../../..{live}/by-request.log").body == b"app"
        server.reload()
        server.check_log()
        moved = server.prefix / "moved" / live.relative_to("/")
        assert (moved / "nginx.pid").read_text() == f"{server.pid}\n"
        assert "GET /" in (moved / "access.log").read_text()
        assert "GET /" in (server.prefix / "logs/kept.log").read_text()
        assert os.readlink(f"/proc/{server.snapshot('pid').processes[-1].pid}/cwd") != str(live)
    assert contents(tmp_path) == before


def test_a_hunt_writes_nothing_outside_its_prefix(live, tmp_path):
    before = contents(tmp_path)
    flags = "--op", "post", "--path", "/stored", "--ops", "20", "--ignore", "temp_files"
    done = support.command("proberlib", "hunt", tmp_path / "nginx.conf", *flags)
    assert done.returncode == 0, done
    assert contents(tmp_path) == before


def test_a_scenario_keeps_its_paths(run_scenario, tmp_path):
    conf = support.conf(http=f"access_log {tmp_path}/mine.log;")
    assert run_scenario({"nginx.conf": conf, **PASS}).returncode == 0
    assert (tmp_path / "mine.log").exists()


@pytest.mark.parametrize(
    "text",
    [
        "pid /dev/null;",
        "rtmp { server { application a { hls_path hls; dash_path /x; record_path /x; access_log /x/y; } } }",
        "http { js_shared_dict_zone zone=a:1m state=/x/y; upstream u { state /x/y; } upload_store /x 1; }",
        "http { vhost_traffic_status_dump /x/y; pagespeed FileCachePath /x; ssl_key_log /x/y; }",
        "stream { server { listen unix:x.sock; access_log /x/y basic; } }",
    ],
)
def test_what_other_modules_write_moves_too(tmp_path, text):
    conf = parsed(text)
    paths.move_written_paths(conf, tmp_path)
    assert all(str(tmp_path) in str(directive) for directive in conf.walk() if directive.body is None)


def test_what_is_no_file_stays(tmp_path):
    conf = parsed("error_log stderr; error_log /dev/null; http { access_log off; rewrite_log on; proxy_store off; }")
    paths.move_written_paths(conf, tmp_path)
    assert [directive for directive in conf.walk() if directive.why] == []


@pytest.mark.parametrize(
    "parts",
    [
        {"http": "error_log stderr emerg;"},
        {"server": "error_log /dev/null;"},
        {"location": "error_log logs/error.log emerg; leak alert;"},
    ],
    ids=["http", "server", "location"],
)
def test_an_alert_reaches_our_log_whatever_the_conf_says(serve, run_scenario, parts):
    parts = {"location": "leak alert;", **parts}
    server = serve(**parts)
    server.get()
    with pytest.raises(AssertionError, match="planted alert"):
        server.check_log()
    result = run_scenario({"nginx.conf": support.conf(**parts), "a.rule": RULE}, "--load", support.LEAKY)
    assert result.returncode == 1 and "planted alert" in result.stdout, result


def test_placeholders_are_filled_in_included_files_and_twice_on_a_line(run_scenario, tmp_path):
    files = {
        "nginx.conf": "daemon off; events {} http { include site; }",
        "site": "server { listen 127.0.0.1:@PORT@; listen 127.0.0.2:@PORT@; location / { @PROBER_LOCATION@ }\n"
        "location = /__probe { @PROBE@ } }",
    }
    assert run_scenario({**files, "a.rule": RULE}).returncode == 0
    with proberlib.Server.start(tmp_path / "case/nginx.conf", location="return 201;") as server:
        assert server.get().status == 201


@pytest.mark.parametrize(
    ("site", "said"),
    [
        ("\nserver { listen @PORT@; access_log\n/x/y;\n@PROBER_HTTP@\nbogus; }", '"bogus" in FOLDER/site:5'),
        ("\n\ninclude missing;", r'"FOLDER/missing" failed .* in FOLDER/site:3'),
        ("server {\nlisten 1 }", 'unexpected "}" in FOLDER/site:2'),
    ],
)
def test_errors_name_the_users_file_and_line(tmp_path, site, said):
    conf = write_files(tmp_path, {"nginx.conf": "events {} http { include site; }", "site": site})
    with pytest.raises(proberlib.ProberError, match=said.replace("FOLDER", re.escape(str(tmp_path)))):
        proberlib.Server.start(conf, http="index a;\nindex b;" * ("@PROBER_HTTP@" in site))


def test_a_hunt_lifts_a_limit_on_requests_that_would_hide_a_leak():
    flags = "--location", "keepalive_requests 100; leak large on=keepalive;", "--op", "keepalive", "--settle", "300"
    done = support.command("proberlib", "hunt", "--load", support.LEAKY, *flags)
    assert done.returncode == 1, done
