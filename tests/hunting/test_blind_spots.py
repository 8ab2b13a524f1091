"""Builds and allocators in which a leak was easy to miss, or a healthy server easy to convict."""

import pytest

import proberlib
from tests import support
from tests.support import weekly

QUICK = {"ops": 100, "settle": 300, "check": False}


def gauges(report):
    assert report.verdict != "inconclusive", report.doubts
    return [finding.gauge for finding in report.findings]


def with_lua(serve, code, start="T = {}"):
    http = f"{support.LUA['http']} init_by_lua_block {{ {start} }}"
    return serve(f"content_by_lua_block {{ {code} }}", **{**support.LUA, "http": http})


@pytest.mark.parametrize(
    "leak",
    [
        "T[#T + 1] = ngx.now()",
        weekly("T[ngx.var.request_id] = true"),
        weekly("table.insert(T, {...})"),
        weekly("T = {next = T, all = ...}"),
    ],
)
def test_a_lua_leak_is_named_by_its_file_and_line(serve, tmp_path, leak):
    script = tmp_path / "handler.lua"
    script.write_text(
        f"local function note(...)\n  local litter = {{1, 2}}\n  {leak}\nend\npcall(note, 1)\nngx.say(1)\n"
    )
    http = f"{support.LUA['http']} init_by_lua_block {{ T = {{}} }}"
    report = proberlib.hunt(serve(f"content_by_lua_file {script};", **{**support.LUA, "http": http}), **QUICK)
    [cause] = report.causes
    assert (gauges(report), cause.source_line.file, cause.source_line.line) == (["lua_bytes"], str(script), 3)
    assert ("more entries in _G.T" in "".join(report.in_words())) == ("next" not in leak)


@pytest.mark.weekly
def test_a_rare_lua_leak_has_its_line_and_cannot_be_accepted(hunt):
    code = "content_by_lua_block { N = N + 1 if N % 150 == 0 then T[#T + 1] = {} end }"
    load = [word for module in support.LUA["load"] for word in ("--load", module)]
    http = f"{support.LUA['http']} init_by_lua_block {{ T, N = {{}}, 0 }}"
    done = hunt(*load, "--http", http, "--location", code, "--op", "get", "--accept", "*", env=support.LUA["env"])
    assert (done.returncode, done.gauges, "--location:1" in done.stdout) == (1, ["lua_bytes"], True), done.stdout


def test_lua_garbage_beside_a_large_table_is_no_leak(serve):
    start = "T = {} for i = 1, 50000 do T[i] = {i} end"
    assert gauges(proberlib.hunt(with_lua(serve, "ngx.say(string.rep(ngx.now(), 200), #T)", start), check=False)) == []


@pytest.mark.parametrize(("kind", "found"), [("malloc", ["heap_chunks"]), ("none", [])])
def test_a_sanitized_build_has_a_heap_gauge(serve, kind, found):
    report = proberlib.hunt(serve(f"leak {kind};", load=[support.LEAKY_ASAN]), **QUICK)
    assert (gauges(report), report.not_measured) == (found, {})


@pytest.mark.parametrize(("kind", "found"), [("slab", ["shm_bytes"]), ("none", [])])
def test_a_zone_that_is_no_slab_hides_no_other(serve, kind, found):
    report = proberlib.hunt(serve(f"leak {kind};", http="leaky_plain_zone status 1m; leaky_zone z 1m;"), **QUICK)
    assert (gauges(report), list(report.not_measured)) == (found, ["zones.status"])


def test_large_slab_allocations_count_as_requests(serve):
    server = serve("leak slab size=5000;", http="leaky_zone z 1m;")
    before = server.snapshot()
    server.get()
    assert proberlib.delta(before, server.snapshot(), "slab_reqs") == 1


@pytest.mark.weekly
@pytest.mark.parametrize(("kind", "found"), [("malloc size=16", ["heap_chunks"]), ("none", [])])
def test_openssls_own_session_cache_is_no_leak_and_hides_none(hunt, tmp_path, tls, kind, found):
    cache = "ssl_session_cache builtin; ssl_session_tickets off;"
    (tmp_path / "a.conf").write_text(support.conf(f"leak {kind};", http=cache, **tls))
    done = hunt("a.conf", "--load", support.LEAKY, "--op", "get", "--ops", "100", "--settle", "200")
    assert (done.returncode, done.gauges) == (len(found), found), done.stdout
    assert len(done.report["causes"]) == len(found)


def test_a_rule_and_the_slope_check_take_the_newer_gauges(serve, run_scenario):
    with pytest.raises(proberlib.CheckFailed, match="which outlives requests"):
        proberlib.slope_check(serve("leak pool;"), "pool_bytes")
    rule = "name a\nsend GET / HTTP/1.0\\r\\n\\r\\n\ndelta temp_files == 0\n"
    done = run_scenario({"a.rule": rule, "nginx.conf": support.conf("leak temp_file;")}, "--load", support.LEAKY)
    assert (done.red, "delta temp_files: 0 -> 1" in done.stdout) == ([1], True), done


@pytest.mark.weekly
def test_lua_with_pending_timers_can_be_read(serve):
    server = with_lua(serve, "ngx.timer.at(100, function() end) ngx.say('x')")
    readings = []
    for _ in range(30):
        for _ in range(30):
            server.get()
        readings.append(server.snapshot("lua_bytes")["lua_bytes"])
    assert readings == sorted(set(readings))
