"""A production conf, hunted as it is."""

import shutil
import socket

import pytest

from tests import support

QUICK = ("--op", "get", "--ops", "20", "--settle", "60")
SHOP = support.ROOT / "tests" / "confs" / "shop"
LOAD = ("--load", support.LEAKY)


@pytest.fixture
def hunt_http(hunt, tmp_path):
    def hunt_http(text, *flags):
        (tmp_path / "nginx.conf").write_text(f"events {{}}\nhttp {{\n{text}\n}}\n")
        return hunt("nginx.conf", *(flags if "--op" in flags else (*QUICK, *flags)))

    return hunt_http


def covered(done):
    return {
        (row["server"], row["location"]): row.get("reason") or set(row["statuses"]) for row in done.report["coverage"]
    }


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_location_is_reached_or_has_a_reason(hunt, tmp_path):
    before = files(SHOP)
    done = hunt(SHOP / "nginx.conf", *QUICK, "--html", "r.html")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "verdict: clean in 11 of 12 locations"), done.stdout
    rows = covered(done)
    assert (rows["80", ""], rows["shop.example", "/admin/"]) == ({"none"}, {"200"})
    assert (rows["shop.example", "/api/rpc/"], rows["shop.example", "/private/"]) == ({"200"}, {"200"})
    assert "--op upstream" in rows["*.shop.example", "@down"]
    assert (rows["shop.example", "= /health"], rows["*.shop.example", "/"]) == ({"204"}, {"200"})
    assert "sites/shop.conf:23" in (tmp_path / "r.html").read_text()
    assert files(SHOP) == before


def test_each_request_lands_where_coverage_says(hunt_http):
    locations = ["= /", "/", "^~ /a/", "/a/b", r'~ "^/u/(\d{3})/(edit|view)$"', r"~* \.JPE?G$", "= /sp%ce"]
    blocks = [f"location {name} {{ return {210 + n}; }}" for n, name in enumerate(locations)]
    blocks.append(r"location /n/ { location ~ \.cgi$ { return 230; } return 231; }")
    names = ["a.example", "*.b.example", "c.*", r"~^(?<user>\w+)\.d\.example$"]
    servers = [
        f"server {{ listen 8080; server_name {name}; location / {{ return {240 + n}; }} }}"
        for n, name in enumerate(names)
    ]
    done = hunt_http("\n".join([f"server {{ listen 8080 default_server; {' '.join(blocks)} }}", *servers]))
    expected = [*range(210, 217), 231, 230, *range(240, 244)]
    assert list(covered(done).values()) == [{str(status)} for status in expected], done.stdout


@pytest.mark.weekly
def test_a_leak_in_one_of_many_locations_of_a_second_server_is_placed(hunt_http):
    healthy = "\n".join(f"location /p{n} {{ leak none; }}" for n in range(20))
    second = "server { listen 80; server_name b.example;\nlocation ~ ^/x/[0-9]+$ { leak malloc; } }"
    done = hunt_http(f"server {{ listen 80;\n{healthy} }}\n{second}", *LOAD)
    [cause] = done.report["causes"]
    assert cause["locations"] == [
        {"server": "b.example", "location": "~ ^/x/[0-9]+$", "file": "nginx.conf", "line": 25}
    ]
    assert "in location ~ ^/x/[0-9]+$ of b.example, at nginx.conf:25" in done.stdout


def test_a_conf_in_which_nothing_is_served_is_inconclusive(hunt_http):
    done = hunt_http("server { listen 80; return 444; } server { listen 80; server_name a; location / { deny all; } }")
    assert (done.returncode, "no location was exercised" in done.stdout) == (2, True), done.stdout


def test_a_name_that_is_only_redirected_does_not_hide_the_locations(hunt_http):
    canonical = "server_name a.example www.a.example; if ($host = a.example) { return 301 //www.a.example; }"
    done = hunt_http(f"server {{ listen 80; {canonical} location /api/ {{ leak malloc; }} }}", *LOAD, "--no-trace")
    assert done.gauges == ["heap_chunks"], done.stdout


def test_a_server_that_only_redirects_does_not_vouch_for_the_rest(hunt_http):
    servers = "server { listen 80; return 301 /; } server { listen 81; location / { deny all; } }"
    done = hunt_http(servers)
    assert (done.returncode, "only redirects were exercised" in done.stdout) == (2, True), done.stdout
    assert hunt_http(servers, "--expect-status", "301").returncode == 0


def test_it_runs_beside_whatever_holds_the_port_and_reaches_no_real_upstream(hunt_http):
    with socket.create_server(("127.0.0.1", 0)) as live:
        live.setblocking(False)
        at = f"127.0.0.1:{live.getsockname()[1]}"
        passes = f"location /a {{ proxy_pass http://{at}; }} location /b {{ set $to {at}; proxy_pass http://$to; }}"
        done = hunt_http(f"server {{ listen {at}; {passes} }}", "--show-diff")
        assert (done.returncode, list(covered(done).values())) == (0, [{"200"}] * 2), done.stdout
        assert f"-server {{ listen {at};" in done.stdout
        with pytest.raises(BlockingIOError):
            live.accept()


@pytest.mark.weekly
def test_an_error_names_the_users_file_and_line(hunt, tmp_path):
    conf = shutil.copytree(SHOP, tmp_path / "shop") / "sites" / "shop.conf"
    conf.write_text(conf.read_text().replace("expires", "expirez"))
    done = hunt("shop/nginx.conf")
    assert (done.returncode, 'unknown directive "expirez" in' in done.stderr) == (2, True)
    assert "sites/shop.conf:15" in done.stderr


@pytest.mark.weekly
def test_what_is_not_spoken_is_listed(hunt, tmp_path):
    stream = "stream { server { listen 53 udp; return a; }\nserver { listen 5432; proxy_pass db.internal:5432; } }"
    (tmp_path / "a.conf").write_text(f"load_module modules/ngx_stream_module.so; events {{}} {stream}")
    support.skip_if_modules_cannot_load(".so")
    done = hunt("a.conf", *QUICK)
    assert (done.returncode, list(covered(done).values())) == (0, ["UDP is not spoken", {"200"}]), done.stdout


@pytest.mark.weekly
def test_the_distributions_own_conf_and_a_lone_site_file(hunt, tmp_path):
    etc = shutil.copytree(support.DEBS / "etc" / "nginx", tmp_path / "etc")
    shutil.copy(etc / "sites-available" / "default", etc / "sites-enabled")
    for conf in etc / "nginx.conf", etc / "sites-available" / "default":
        done = hunt(conf, *QUICK, "--expect-status", "403,404")
        assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "verdict: clean in 1 of 1 location"), done


@pytest.mark.weekly
def test_requests_come_from_an_access_log(hunt_http, hunt, tmp_path):
    lines = [f'GET /item/{n}?page=1 HTTP/1.1" 200' for n in range(9)] + [
        'GET /search?q=a HTTP/2.0" 200',
        'DELETE /x HTTP/1.1" 204',
    ]
    (tmp_path / "access.log").write_text(
        "".join(f'10.0.0.1 - - [1/Jan/2026:00:00:00 +0000] "{line} 5\r\n' for line in lines)
    )
    search = 'location /search { if ($arg_q = "") { return 200; } leak malloc; }'
    server = f"server {{ listen 80; location / {{ leak none; }} {search} location /z {{ }} }}"
    assert hunt_http(server, *LOAD).returncode == 0
    done = hunt_http(server, *LOAD, "--from-log", "access.log")
    assert [finding["path"] for finding in done.report["findings"]] == ["/search?q=..."], done.stdout
    assert covered(done)["80", "/z"] == {"200"}
    assert hunt("--location", "return 404;", *QUICK, "--from-log", "access.log").returncode == 2
