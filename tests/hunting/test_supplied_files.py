"""A request gets the files that it looks for, and the user's own folders stay as they are."""

import pytest

from tests import support

QUICK = ("--op", "get", "--ops", "20", "--settle", "60", "--no-trace", "--load", support.LEAKY)
PHP = "fastcgi_pass unix:/run/php.sock;"


@pytest.fixture
def hunt_server(hunt, tmp_path):
    def hunt_server(server, *flags, http=""):
        (tmp_path / "nginx.conf").write_text(f"events {{}}\nhttp {{ {http} server {{\n{server}\n}} }}\n")
        return hunt("nginx.conf", *QUICK, *flags, env=support.WITH_LIBRARIES)

    return hunt_server


def covered(done):
    return {row["location"]: row.get("reason") or set(row["statuses"]) for row in done.report["coverage"]}


@pytest.mark.weekly
def test_a_leak_behind_each_kind_of_test_for_a_file_is_found(hunt_server):
    guards = {
        "/tried/": "try_files $uri =404;",
        "/falls-back/": "try_files $uri @other;",
        "/asked/": 'if ( !-f "$request_filename" ) { return 404; }',
        "/script/": r"fastcgi_split_path_info ^(.+/script)(/.*)$; try_files $fastcgi_script_name.php =404;",
        "/alias/": "alias /absent/elsewhere/; try_files $uri =404;",
    }
    locations = "\n".join(f"location {path} {{ {guard} leak malloc; }}" for path, guard in guards.items())
    done = hunt_server(f"root /absent/$host/www; {locations} location @other {{ return 204; }}")
    assert {finding["path"].rpartition("/")[0] + "/" for finding in done.report["findings"]} == set(guards), done.stdout
    assert covered(done)["@other"] == {"204"}


def test_every_location_of_a_php_site_is_covered(hunt_server):
    done = hunt_server(rf"""
        root /absent; index index.php; disable_symlinks on; open_file_cache max=9; open_file_cache_errors on;
        error_page 404 /404.html;
        location = / {{ }}
        location = /robots.txt {{ alias /absent/robots; }}
        location = /404.html {{ internal; }}
        location /listed/ {{ autoindex on; }}
        location /config {{ deny all; }}
        location /gone {{ return 410; }}
        location /app/ {{ try_files /maintenance.html $uri @app; }}
        location @app {{ return 202; }}
        location /old/ {{ rewrite ^/old/(\d+)$ /new/$1 last; return 204; }}
        location /new/ {{ internal; return 203; }}
        location ~ \.php$ {{ try_files $fastcgi_script_name =404; {PHP} }}
    """)
    statuses = [{"200"}, {"200"}, {"404"}, {"200"}, {"403"}, {"410"}, {"200", "202"}, {"202"}, {"203", "204"}]
    assert (done.returncode, list(covered(done).values())) == (0, [*statuses, {"203"}, {"200"}]), done.stdout


@pytest.mark.weekly
def test_a_server_that_rewrites_for_lack_of_a_file_still_reaches_its_other_locations(hunt_server):
    front = f"if (!-e $request_filename) {{ rewrite ^ /index.php last; }} location = /index.php {{ {PHP} }}"
    done = hunt_server(rf"root /absent; {front} location ~ \.css$ {{ leak malloc; }}")
    assert done.gauges == ["heap_chunks"], done.stdout


def test_the_users_files_are_served_beside_ours_and_their_folder_is_not_written(hunt_server, public_folder):
    (public_folder / "sub").mkdir()
    (public_folder / "sub" / "mine.txt").write_text("mine")
    locations = rf"location ~ ^/sub/\w+\.php$ {{ try_files $uri =404; {PHP} }} location = /sub/mine.txt {{ }}"
    done = hunt_server(f"root {public_folder}; {locations}", "--allow-write", public_folder)
    assert list(covered(done).values()) == [{"200"}] * 2, done.stdout
    assert sorted(path.name for path in public_folder.rglob("*")) == ["mine.txt", "sub"]


def test_a_given_path_gets_its_script_but_a_mistyped_one_gets_no_page(hunt_server, public_folder):
    server = rf"root {public_folder}; location / {{ }} location ~ \.php$ {{ try_files $uri =404; {PHP} }}"
    assert hunt_server(server, "--path", "/shop/cart.php").returncode == 0
    done = hunt_server(server, "--path", "/mistyped")
    assert (done.returncode, "it only ever answered 404" in done.stdout) == (2, True), done.stdout


def test_a_file_of_ours_hides_no_fallback_and_an_expected_404_hides_no_handler(hunt_server):
    done = hunt_server(
        """
        root /absent;
        location /a/ { try_files /$host/maintenance.html @a; } location @a { return 201; }
        location = /b { try_files $uri @b; } location @b { return 202; }
        location /c/ { try_files $uri =404; leak malloc; }
        """,
        *("--expect-status", "404"),
    )
    assert (covered(done)["@a"], covered(done)["@b"], done.gauges) == ({"201"}, {"202"}, ["heap_chunks"]), done.stdout


@pytest.mark.weekly
@pytest.mark.parametrize("flags", [("--path", "/x"), ()])
def test_no_file_turns_a_request_away_from_a_fallback_that_refuses_it(hunt_server, flags):
    app = 'location @app { content_by_lua_block { package.loaded[io.open("/dev/null")] = true ngx.exit(404) } }'
    lua = [word for module in support.LUA["load"] for word in ("--load", module)]
    server = f"root /absent; location = /x {{ try_files $uri @app; }} {app}"
    done = hunt_server(server, *lua, *flags, http=support.LUA["http"])
    assert "fds" in done.gauges, done.stdout
