"""A bug in Lua is put at the line that the user wrote, under an id that lasts."""

import json
from textwrap import dedent

import pytest

import proberlib
from tests import support
from tests.support import weekly

LOAD = [word for module in support.LUA["load"] for word in ("--load", module)]
FFI = "ffi = require 'ffi' C = ffi.C ffi.cdef 'void *malloc(size_t); size_t strlen(const char *);'"
HTTP = f"{support.LUA['http']} init_by_lua_block {{ {FFI} }}"
# LuaJIT has compiled the code long before this many requests have been sent.
QUICK = ("--ops", "40", "--settle", "200")


def hunt(folder, *arguments):
    """For each cause: its file, its line, its owner and its id. Also the places that SARIF marks."""
    reports = "--json", "r.json", "--sarif", "r.sarif", "--html", "r.html"
    done = support.command("proberlib", "hunt", *arguments, *LOAD, *QUICK, *reports, env=support.LUA["env"], cwd=folder)
    assert (done.returncode, "No stack" in done.stdout) == (1, False), done.stdout + done.stderr
    causes = []
    for cause in json.loads((folder / "r.json").read_text())["causes"]:
        frame = next(frame for frame in cause["stack"] if frame["object"] == "Lua")
        assert f"{frame['file']}:{frame['line']}" in done.stdout
        causes.append((frame["file"], frame["line"], cause["owner"], cause["id"]))
    results = json.loads((folder / "r.sarif").read_text())["runs"][0]["results"]
    marked = [result["locations"][0]["physicalLocation"] for result in results]
    return sorted(causes), sorted((one["artifactLocation"]["uri"], one["region"]["startLine"]) for one in marked)


def line_with(text, path):
    return next(number for number, line in enumerate(path.read_text().split("\n"), 1) if text in line)


@pytest.mark.weekly
def test_each_call_through_the_ffi_has_its_line_however_hot_it_is(tmp_path):
    location = """content_by_lua_block {
        C.malloc(700)
        for i = 1, 70 do
            local size = 20 + i % 2
            C.malloc(size)
        end
    }
    header_filter_by_lua_block {
        C.malloc(100)
    }"""
    causes, _ = hunt(tmp_path, "--location", location, "--http", HTTP, "--op", "get")
    assert [cause[:3] for cause in causes] == [("--location", line, "ngx_http_lua_module.so") for line in (2, 5, 9)]


@pytest.mark.weekly
def test_a_relative_file_has_one_cause_with_one_id_in_every_checkout(tmp_path):
    found = []
    for name, heading in ("first", ""), ("second", "-- A new line.\n"):
        (folder := tmp_path / name / "lua").mkdir(parents=True)
        (folder / "app.lua").write_text(f"{heading}local function take()\n  C.malloc(700)\nend\ntake()\n")
        (folder.parent / "a.conf").write_text(support.conf("content_by_lua_file lua/app.lua;", http=HTTP))
        found.append(hunt(folder.parent, "a.conf", "--op", "get", "--op", "keepalive"))
    ([(*first, first_id)], first_marked), ([(*second, second_id)], _) = found
    assert (first[:2], second[:2], first_marked) == (["lua/app.lua", 2], ["lua/app.lua", 3], [("lua/app.lua", 2)])
    assert first_id == second_id


@pytest.mark.weekly
def test_a_block_is_at_its_line_of_the_conf_and_of_an_included_file(tmp_path):
    block = "by_lua_block {\n  local a = '@PORT@'\n  C.malloc(%d)\n}\n"
    conf, included = tmp_path / "a.conf", tmp_path / "more.conf"
    conf.write_text(support.conf(f"include more.conf; content_{block % 700}", http=HTTP), newline="\r\n")
    included.write_text(f"# More.\n\nlog_{block % 300}")
    causes, marked = hunt(tmp_path, "a.conf", "--op", "get")
    assert [cause[:2] for cause in causes] == marked == [("a.conf", line_with("(700)", conf)), ("more.conf", 5)]
    assert "C.malloc(300)</span>" in (tmp_path / "r.html").read_text().split('class="faulty"', 1)[1]


@pytest.mark.weekly
def test_blocks_that_lua_takes_for_one_are_told_apart(tmp_path):
    block = "location /%s { content_by_lua_block { C.malloc(%d) } }"
    server = f"{block % ('a', 700)} {block % ('b', 300)}\n{block % ('c', 700)}"
    location = "content_by_lua_block { for _, path in ipairs {'/a', '/b', '/c'} do ngx.location.capture(path) end }"
    (conf := tmp_path / "a.conf").write_text(support.conf(location, http=HTTP, server=server))
    causes, _ = hunt(tmp_path, "a.conf", "--op", "get", "--path", "/")
    first = line_with("location /a", conf)
    assert ([cause[1] for cause in causes], len({cause[3] for cause in causes})) == ([first, first, first + 1], 3)


@pytest.mark.weekly
@support.needs("perl")
def test_a_suite_gets_the_lines_of_its_test_file_and_of_its_library(tmp_path):
    for folder in ("t", "lib"):
        (tmp_path / folder).mkdir()
    (tmp_path / "lib" / "mine.lua").write_text("return function()\n  C.malloc(30)\nend\n")
    text = f"""\
        use Test::Nginx::Socket 'no_plan';
        $ENV{{TEST_NGINX_HTML_DIR}} = html_dir(); run_tests();
        __DATA__
        === TEST 1: leaks
        --- http_config
        {HTTP.replace(";;", ";./lib/?.lua;$TEST_NGINX_HTML_DIR/?.lua;;")}
        --- user_files
        >>> given.lua
        return function()
            C.malloc(100)
        end
        --- config
        location /t {{
            content_by_lua '
                require "mine"() require "given"()
                C.malloc(700)
            ';
        }}
        --- request
        GET /t
        """
    (tmp_path / "t" / "a.t").write_text(dedent(text))
    causes, marked = hunt(tmp_path, "t", "--op", "request")
    assert [cause[:2] for cause in causes] == marked == [("lib/mine.lua", 2), ("t/a.t", 10), ("t/a.t", 16)]


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        weekly("hang", "local n = 0\n while true do n = n + 1 end"),
        weekly("hang", "jit.off() local n = 0\n while true do n = n + 1 end"),
        ("crash", "local s = ffi.new('char[2]')\n for i = 1, 999 do N = C.strlen(s + bit.rshift(i, 9) * 2^47) end"),
    ],
)
def test_a_halt_in_compiled_or_interpreted_code_has_its_line(serve, tmp_path, kind, code):
    server = serve(f"content_by_lua_block {{ {code} }}", **{**support.LUA, "http": HTTP})
    (cause,) = proberlib.hunt(server, ops=4, settle=4, check=False).causes
    line = line_with(code.split("\n")[1], tmp_path / "nginx-0.conf")
    assert (cause.kind, cause.owner, cause.source_line.line) == (kind, "ngx_http_lua_module.so", line)
