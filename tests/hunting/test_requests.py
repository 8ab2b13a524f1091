"""What a hunt sends: shaped by flags, given as files, or made by a callable."""

import re

import pytest

import proberlib
from tests import support

QUICK = ("--ops", "20", "--settle", "30", "--no-trace")
SEEN = "$request_method $request_uri $host $http_x_key $request_body"


@pytest.fixture
def seen(hunt, tmp_path):
    """seen(*flags) hunts, and gives the result and what nginx got, as the words of SEEN for each request."""

    def seen(*flags):
        (tmp_path / "seen.lua").write_text(
            "ngx.req.read_body()\n"
            f'local log = io.open("{tmp_path}/seen.log", "a")\n'
            f'log:write(ngx.var.seen, ngx.req.get_body_data() or "", "\\n") log:close() collectgarbage()\n'
        )
        location = f'set $seen "{SEEN}"; content_by_lua_file {tmp_path}/seen.lua;'
        loads = [word for module in support.LUA["load"] for word in ("--load", module)]
        done = hunt(
            *loads,
            "--http",
            support.LUA["http"],
            "--location",
            location,
            *QUICK,
            *flags,
            "--allow-write",
            tmp_path,
            env=support.LUA["env"],
        )
        return done, [line.split(" ") for line in (tmp_path / "seen.log").read_text().splitlines()]

    return seen


@pytest.mark.weekly
def test_flags_shape_every_request_and_the_number_is_new_each_time(seen):
    _, requests = seen(
        *("--op", "get,post,keepalive", "--path", "/a/@N@", "--host", "h@N@.example", "--header", "X-Key: k@N@"),
        *("--method", "PUT", "--body", "@N@b"),
    )
    numbers = [path.removeprefix("/a/") for _, path, *_ in requests]
    assert requests == [["PUT", f"/a/{n}", f"h{n}.example", f"k{n}", f"{n}b"] for n in numbers]
    assert len(set(numbers)) == len(numbers) > 90


@pytest.mark.weekly
def test_a_body_from_a_file_goes_with_the_post_and_get_stays_a_get(seen, tmp_path):
    (tmp_path / "body").write_text("a=1")
    _, requests = seen("--op", "get,post", "--body", "@body")
    assert {(method, body) for method, *_, body in requests} == {("GET", ""), ("POST", "a=1")}


def test_request_files_run_alone_and_in_order_with_one_number(seen, tmp_path):
    (tmp_path / "fill.http").write_text("GET /@N@ HTTP/1.1\nHost: a\nX-Key: old\n")
    (tmp_path / "purge.http").write_text("PURGE /@N@ HTTP/1.1\nHost: b\nContent-Length: 3\n\n@N@")
    done, requests = seen("--op", "request", "--request", "fill.http,purge.http", "--header", "x-key: new")
    assert [(trial["operation"], trial["path"]) for trial in done.report["operations"]] == [
        ("request", "fill.http,purge.http")
    ]
    assert requests[18:20] == [["GET", "/10", "a", "new", ""], ["PURGE", "/10", "b", "new", "10"]]


def test_one_request_of_a_sequence_that_is_always_refused_leaves_doubt(hunt, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"GET /{name} HTTP/1.0\n")
    done = hunt("--location", f"location /b {{ return 403; }} {support.OK}", "--op=request", "--request=a,a,b", *QUICK)
    assert (done.returncode, "GET /b: it only ever answered 403" in done.stdout) == (2, True), done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--header", "no colon"], "wants 'NAME: VALUE'"),
        (["--header", "a b: 1"], "not a header's name"),
        (["--header", "A: 1\r\nB: 2"], "holds a line break"),
        (["--method", ""], "is not a method"),
        (["--host", "http://a/"], "is not a host name"),
        (["--body", "@missing"], "cannot read missing"),
        (["--request", ","], "commas between them"),
    ],
)
def test_a_flag_that_cannot_be_sent_is_refused(hunt, flags, message):
    done = hunt("--location", support.OK, *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch(f".*{message}.*\n", done.stderr)


def test_a_callable_runs_concurrently_and_meets_what_one_client_cannot(serve):
    zone = "limit_conn_zone $server_port zone=all:64k;"
    second_client = "limit_conn all 1; error_page 503 = /second; leak none delay=3;"
    server = serve(second_client, server="location /second { leak malloc; }", http=zone)

    def verdict(concurrency):
        return proberlib.hunt(server, server.get, concurrency=concurrency, ops=20, settle=30, check=False).verdict

    assert (verdict(1), verdict(4)) == ("clean", "leak")
    with pytest.raises(ZeroDivisionError):
        proberlib.hunt(server, lambda: 1 / 0, concurrency=4)
    with pytest.raises(proberlib.ProberError, match="concurrency is for a callable"):
        proberlib.hunt(server, "get", concurrency=4)
