"""Hunts that find nothing, but have not shown that nothing is there. Each has a healthy twin."""

import json
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from tests import support
from tests.hunting.test_real_leaks import LUA, LUA_ENV, LUA_PATH
from tests.support import weekly

# A hunt has a verdict only if its requests run the module.
ANY_LUA = "log_by_lua_block { return }"
QUICK = ("--op", "get", "--ops", "100", "--settle", "300")
BRIEFLY = {"ops": 100, "settle": 300}


def test_a_crash_in_nginxs_own_frames_is_not_accepted_as_nginxs(hunt_location):
    done = hunt_location("leaky_finalize_twice;", **BRIEFLY, accept=["nginx", "unknown"])
    (cause,) = done.report["causes"]
    assert (done.returncode, cause["kind"], cause["accepted"]) == (1, "crash", False), done.stdout
    assert f"Not accepted: the owner of {cause['id']} is only a guess" in done.stdout

    by_id = hunt_location("leaky_finalize_twice;", **BRIEFLY, accept=cause["id"])
    assert (by_id.returncode, by_id.report["causes"][0]["accepted"]) == (2, True), by_id.stdout
    assert "ended the measuring" in " ".join(by_id.stdout.split())


def test_a_worker_that_dies_after_each_reply_is_a_crash_under_keepalive(hunt_location):
    done = hunt_location("leaky_finalize_twice;", "keepalive")
    assert (done.returncode, done.gauges[-1], "closes the connection" in done.stdout) == (1, "crashes", False)


def test_nothing_is_clean_in_no_location(hunt, tmp_path):
    (tmp_path / "elsewhere.txt").write_text("here")
    locations = "location /a { return 200; } location /b { return 200; }"
    conf = f"events {{}} http {{ server {{ listen 127.0.0.1:@PORT@; root {tmp_path}; {locations} }} }}"
    (tmp_path / "nginx.conf").write_text(conf)
    done = hunt("nginx.conf", "--path", "/elsewhere.txt", *QUICK, "--junit", "r.xml")
    assert (done.returncode, "no location was exercised" in done.stdout) == (2, True), done.stdout
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("errors") == "1"
    served = hunt("nginx.conf", "--path", "/a", *QUICK)
    assert served.stdout.endswith("verdict: clean in 1 of 2 locations\n")
    assert "@PORT@" not in served.stdout + json.dumps(served.report)


@pytest.mark.parametrize(
    ("http", "location", "quoted"),
    [
        ('init_worker_by_lua_block { m = require "absent" }', "log_by_lua_block { m.count() }", "'absent' not found"),
        ("", "log_by_lua_block { m.count() }", "attempt to index global 'm'"),
        ("", "log_by_lua_block { ngx.timer.at(0, function() error('no luck') end) }", "no luck"),
        ("init_worker_by_lua_block { ngx.timer.at(0, function() error('no luck') end) }", ANY_LUA, "no luck"),
        (
            "lua_max_running_timers 4;",
            "log_by_lua_block { ngx.timer.at(0, function() ngx.sleep(600) end) }",
            "running_timers are not enough",
        ),
    ],
)
def test_lua_that_never_ran_leaves_no_verdict_and_is_quoted(hunt_location, http, location, quoted):
    done = hunt_location(f"return 200; {location}", **BRIEFLY, http=http)
    assert (done.returncode, quoted in " ".join(done.stdout.split())) == (2, True), done.stdout
    ignoring = hunt_location(f"return 200; {location}", **BRIEFLY, ignore=["script_errors", "lua_bytes"], http=http)
    assert ignoring.returncode == 0


def test_a_log_that_is_set_to_crit_does_not_hide_that_lua_never_ran(hunt):
    location = "return 200; error_log logs/error.log crit; log_by_lua_block { m.count() }"
    flags = *LUA, "--http", LUA_PATH, "--location", location, *QUICK
    done = hunt(*flags, env=LUA_ENV)
    assert (done.returncode, "attempt to index global 'm'" in " ".join(done.stdout.split())) == (2, True), done.stdout
    assert hunt(*flags, "--ignore", "script_errors,lua_bytes", env=LUA_ENV).returncode == 0


def test_lua_that_fails_as_each_worker_exits_leaves_a_reload_without_a_verdict(hunt_location):
    done = hunt_location("return 200;", "reload", http="exit_worker_by_lua_block { error('no luck') }")
    assert (done.returncode, "no luck" in done.stdout) == (2, True), done.stdout


def test_a_background_job_that_logs_an_error_of_its_own_has_run(hunt_location):
    http = "init_worker_by_lua_block { ngx.timer.at(0, function() ngx.log(ngx.ERR, 'no luck') end) }"
    assert hunt_location(f"return 200; {ANY_LUA}", **BRIEFLY, http=http).returncode == 0


def test_lua_that_logs_an_error_of_its_own_has_run(hunt_location):
    assert (
        hunt_location("return 200; log_by_lua_block { ngx.log(ngx.ERR, 'failed to run away') }", **BRIEFLY).returncode
        == 0
    )


def test_the_error_behind_a_500_is_quoted(hunt_location):
    done = hunt_location("content_by_lua_block { error('no luck') }", **BRIEFLY)
    assert (done.returncode, "no luck" in done.report["operations"][0]["reason"]) == (2, True), done.stdout


@pytest.mark.parametrize("limit", [weekly(""), "lua_max_pending_timers 100;", weekly("lua_max_pending_timers 8;")])
def test_timers_that_stop_growing_at_luas_limit_are_a_leak(hunt_location, limit):
    done = hunt_location("return 200; log_by_lua_block { ngx.timer.at(3600, function() end) }", http=limit)
    assert (done.returncode, {"timers", "exhaustion"} <= set(done.gauges)) == (1, True), done.stdout
    assert "lua_max_pending_timers is" in done.stdout


def test_timers_that_stop_growing_by_themselves_have_settled(hunt_location):
    lua = "if ngx.timer.pending_count() < 50 then ngx.timer.at(3600, function() end) end"
    location = f"return 200; log_by_lua_block {{ {lua} }}"
    done = hunt_location(location, http="lua_max_pending_timers 100;")
    assert (done.returncode, "Settled: get /: " in done.stdout) == (0, True), done.stdout


def test_growth_that_stops_as_errors_begin_leaves_no_verdict(hunt_location):
    location = "return 200; log_by_lua_block { ngx.timer.at(0, function() ngx.sleep(3600) end) }"
    done = hunt_location(location, http="lua_max_running_timers 64;")
    assert (done.returncode, "running_timers are not enough" in " ".join(done.stdout.split())) == (2, True), done.stdout


def test_a_log_adds_to_the_requests_that_are_derived(hunt, tmp_path):
    conf = support.conf("leak none;", server="location /hidden { leak file; } location /logged { leak none; }")
    (tmp_path / "nginx.conf").write_text(conf)
    (tmp_path / "access.log").write_text('::1 - - [x] "GET /logged/1 HTTP/1.1" 200 2\n')
    done = hunt("nginx.conf", "--load", support.LEAKY, "--from-log", "access.log", *QUICK, "--no-trace")
    assert (done.returncode, {finding["path"] for finding in done.report["findings"]}) == (1, {"/hidden"}), done.stdout
    assert "/logged/1" in {trial["path"] for trial in done.report["operations"]}


def test_ctrl_c_reports_what_is_known(tmp_path):
    conf = support.conf("leak file;", server="location /slow { leak none delay=500; }")
    (tmp_path / "nginx.conf").write_text(conf)
    flags = ("--load", support.LEAKY, "--path", "/", "--path", "/slow", "-v", "--json", "r.json")
    support.skip_if_modules_cannot_load(*flags)
    command = [support.SCRIPTS / "proberlib", "hunt", "nginx.conf", *flags, *QUICK]

    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as hunting:
        try:
            assert any("next: get /slow" in line for line in hunting.stderr)
        finally:
            hunting.send_signal(signal.SIGINT)
        stdout, stderr = hunting.communicate(timeout=30)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (hunting.returncode, "Traceback" in stderr, report["partial"], report["verdict"]) == (
        130,
        False,
        True,
        "leak",
    )
    assert "1 descriptor" in stdout and "this report is partial" in stdout
