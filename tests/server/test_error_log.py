"""The classifier and the cursor, on the corners of each format and on what a real nginx writes."""

import json
from urllib.parse import quote

import pytest

import proberlib
from proberlib.server.error_log import LogCursor, parse_line, parse_lines
from tests import support

NOW = "2026/01/02 03:04:05"
CLIENT = ', client: 127.0.0.1, server: , request: "GET / HTTP/1.1"'


def logged(level, message):
    return f"{NOW} [{level}] 7#7: {message}"


def angie(level, message, **more):
    return json.dumps({"time": "2026-01-02T03:04:05.678Z", "level": level, "pid": 7, "message": message, **more})


@pytest.mark.parametrize(
    ("text", "level", "kind"),
    [
        (logged("alert", "worker process 8 exited on signal 11"), "alert", "crash"),
        (logged("notice", "cache manager process 8 exited with code 1"), "notice", "crash"),
        (logged("notice", "worker process 8 exited with code 0"), "notice", None),
        (logged("crit", "accept4() failed (24: Too many open files)"), "crit", "exhaustion"),
        (logged("crit", f'*1 open() "/a" failed (24: Too many open files){CLIENT}'), "crit", "exhaustion"),
        (logged("crit", 'ngx_slab_alloc() failed: no memory in zone "a"'), "crit", "exhaustion"),
        (logged("alert", "8 worker_connections are not enough"), "alert", "exhaustion"),
        (logged("warn", "8 worker_connections are not enough, reusing connections"), "warn", None),
        (logged("alert", "*3 open socket #4 left in connection 2"), "alert", "open_socket"),
        (logged("error", f'*1 open() "/[alert] Too many open files AddressSanitizer" failed{CLIENT}'), "error", None),
        (logged("error", f'*1 no{CLIENT}, referrer: "worker process 8 exited on signal 11"'), "error", None),
        (logged("alert", f'*1 "{logged("info", "fine")}"{CLIENT}'), "alert", None),
        (logged("debug", "*1 http header: X: Cannot allocate memory"), "debug", None),
        (logged("error", "*1 lua entry thread aborted: runtime error: a.lua:2: boom"), "error", None),
        ("a.lua:2: runtime error: nested", None, None),
        ("content_by_lua(nginx.conf:9):2: runtime error: nested", None, None),
        ("no newline" + logged("crit", "hidden"), "crit", None),
        ("nginx: [emerg] unknown directive", "emerg", None),
        ("src/foo.c:3:5: runtime error: signed integer overflow", None, "sanitizer"),
        ("(/a/foo.so+0x1a2b): runtime error: load of null pointer", None, "sanitizer"),
        ("==8==ERROR: AddressSanitizer: heap-use-after-free", None, "sanitizer"),
        (angie("alert", "worker process 8 exited on signal 11"), "alert", "crash"),
        (angie("crit", "accept4() failed", error={"code": 24, "message": "Too many open files"}), "crit", "exhaustion"),
        (angie("error", '[alert] ","level":"alert', http={"level": "crit"}), "error", None),
        (angie("alert", "x" * 99)[:-20], "alert", None),
        ("{not json", None, None),
    ],
)
def test_what_a_line_says(text, level, kind):
    line = parse_line(text)
    assert (line.level, line.kind) == (level, kind)
    if line.is_severe or kind:
        assert list(parse_lines([text], only_notable=True)) == [line]


def test_a_message_that_was_cut_short_hides_nothing_after_it():
    lines = parse_lines([logged("error", '*1 open() "/aaa'), "a.c:1:2: runtime error: x", logged("alert", "real")])
    assert [(line.level, line.kind) for line in lines] == [("error", None), (None, "sanitizer"), ("alert", None)]


def test_a_cursor_gives_each_new_line_once_it_is_finished_and_follows_a_rotation(tmp_path):
    path = tmp_path / "error.log"
    path.write_text("[alert] old\n")
    cursor = LogCursor(path)
    path.write_text("[alert] old\n[alert] new\n[alert] unfin")
    assert cursor.first(level="alert") == "[alert] new"
    assert [line.message for line in cursor.take_notable()] == ["new"]
    path.write_text("[alert] old\n[alert] new\n[alert] unfinished\n")
    assert [line.message for line in cursor.take_notable()] == ["unfinished"]
    path.rename(tmp_path / "error.log.1")
    path.write_text("[crit] rotated\n" * 9)
    assert [line.message for line in cursor.take_notable()] == ["rotated"] * 9


def test_a_client_cannot_fake_a_severe_line_or_a_report(serve):
    server = serve("root @PREFIX@;")
    words = ["[alert] a", "AddressSanitizer", "a.c:1:2: runtime error: a", logged("crit", "a")]
    for path in [*words, *(f"\n{text}" for text in words), "\n[alert] a\nb", f'"\n{logged("emerg", "a")}']:
        assert server.get(f"/{quote(path)}").status == 404
    assert f"\n{NOW} [crit]" in server.error_log.read_text()
    server.check_log()


def test_a_lua_error_is_no_sanitizer_report(serve):
    server = serve('content_by_lua_block { error("boom") }', **support.LUA)
    assert server.get().status == 500
    assert "runtime error:" in server.error_log.read_text()
    server.check_log()


def test_ubsan_fails_a_hunt_and_the_gate_though_it_reports_only_once(serve, tmp_path):
    (tmp_path / "add.c").write_text("int add(int a) { return a + 2147483647; }\n")
    gcc = ("/usr/bin/env", "gcc", "-shared", "-fPIC", "-fsanitize=undefined", "-o", "add.so", "add.c")
    assert support.command(*gcc, cwd=tmp_path).returncode == 0
    lua = f'local ffi = require "ffi" ffi.cdef "int add(int);" lib = lib or ffi.load("{tmp_path}/add.so")'
    server = serve(f"content_by_lua_block {{ {lua} ngx.say(lib.add(1)) }}", **support.LUA)
    for _ in "while it reports", "afterwards":
        [finding] = proberlib.hunt(server, ops=20, settle=20, check=False).findings
        assert finding.gauge == "undefined_behavior"
    with pytest.raises(proberlib.CheckFailed, match=r"add\.c:1:.*signed integer overflow"):
        server.check_log()


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (angie("alert", "planted"), 1),
        (angie("error", "a client said [alert]"), 0),
        ("a.c:1:2: runtime error: planted", 1),
        (logged("error", "*1 lua entry thread aborted: runtime error: a.lua:2: boom"), 0),
    ],
    ids=["json alert", "json error", "ubsan", "lua"],
)
def test_a_scenario_is_judged_by_what_its_log_lines_say(run_scenario, line, status):
    driver = f"""echo '{line}' >>"$PROBER_PREFIX/logs/error.log"; echo 1..1; echo ok 1"""
    result = run_scenario({"driver.sh": driver})
    assert (result.returncode, "planted" in result.stdout) == (status, bool(status)), result


def test_a_hunt_sees_a_crash_though_the_conf_logs_only_emerg(tmp_path):
    conf = support.conf("leak crash every=5;", http="error_log /dev/null;").replace("log notice", "log emerg")
    (tmp_path / "nginx.conf").write_text(conf)
    done = support.command(
        "proberlib", "hunt", tmp_path / "nginx.conf", "--load", support.LEAKY, "--op=get", "--no-trace"
    )
    assert (done.returncode, "exited on signal 11" in done.stdout) == (1, True), done.stdout


def last_of(*texts):
    return list(parse_lines(texts))[-1]


def test_the_rest_of_a_clients_message_has_no_kind_but_stderr_has():
    assert parse_line("Too many open files, client: 127.0.0.1, server: a").kind is None
    assert parse_line("Too many open files").kind == "exhaustion"


@pytest.mark.parametrize(
    ("before", "level"),
    [
        ([f"{NOW} [error] 1#1: *5 open() /a"], None),
        ([f"{NOW} [error] 1#1: *5 open() /a", "more of its path"], None),
        ([f"{NOW} [error] 1#1: no connection"], "alert"),
        ([f"{NOW} [debug] 1#1: *5 http header"], "alert"),
        ([f"{NOW} [error] 1#1: *5 open() /a", "b failed, client: 127.0.0.1, server: a"], "alert"),
    ],
)
def test_a_short_stamp_counts_unless_a_clients_message_is_unfinished(before, level):
    assert last_of(*before, "nginx: [alert] trouble").level == level


def test_a_line_that_follows_no_unfinished_one_keeps_its_level_whatever_the_request_holds():
    line = f'{NOW} [alert] 1#1: *5 trouble, client: 127.0.0.1, server: a, request: "GET /%0A{NOW} [alert] 1#1: *5 "'
    assert parse_line(line).level == "alert"


def test_json_may_hold_a_raw_tab_and_needs_a_level():
    assert parse_line('{"level": "crit", "message": "a\tb"}').message == "a\tb"
    assert parse_line('{"message": "no level"}').level is None
    assert parse_line("[1, 2]").level is None


def test_ordinary_lines_are_passed_over_only_if_asked():
    texts = [f"{NOW} [info] 1#1: hello", f"{NOW} [crit] 1#1: trouble"]
    assert [len(list(lines)) for lines in (parse_lines(texts), parse_lines(texts, only_notable=True))] == [2, 1]
