"""`--op upstream` names the misbehaviour that leaks, and no other."""

import pytest

from tests.support import weekly

QUICK = ("--op", "upstream", "--ops", "12", "--settle", "40")
AT = "127.0.0.1:@BACKEND_PORT@"


def ways(done, verdict):
    return {trial["way"] for trial in done.report["operations"] if trial["verdict"] == verdict}


@pytest.mark.parametrize(
    ("way_out", "leaking", "may_leak"),
    [
        weekly("none", set(), set()),
        weekly("refused", {"refused"}, set()),
        weekly("timeout", {"stall", "stall-in-body"}, set()),
        ("cut_head", {"cut-in-head"}, {"garbage"}),
        weekly("cut_body", {"cut-in-body", "length-too-long"}, set()),
        weekly("bad_head", {"garbage"}, {"length-too-long"}),
        weekly("bad_trailer", {"length-too-short"}, set()),
        weekly("split", {"drip"}, {"client-leaves"}),
        weekly("idle_closed", {"idle-closed"}, {"length-too-short"}),
        weekly("client_left", {"client-leaves"}, set()),
    ],
)
def test_the_way_that_leaks_is_named(hunt_leak, way_out, leaking, may_leak):
    done = hunt_leak(f"leaky_fetch @BACKEND_PORT@ {way_out};", "--backend", "memcached", *QUICK)
    assert (ways(done, "leak") - may_leak, ways(done, "inconclusive")) == (leaking, set()), done.stdout
    assert [cause["stack"][0]["file"] for cause in done.report["causes"]] == ["fetch.c"] * bool(leaking)


@pytest.mark.weekly
def test_a_plain_proxy_is_clean_in_every_way_without_waiting_for_its_timeouts(hunt):
    http = f"upstream app {{ server {AT}; server {AT}; keepalive 4; }}"
    location = 'proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection "";'
    done = hunt("--http", http, "--location", location, "--op", "upstream", "--ops", "40")
    assert (done.returncode, len(ways(done, "clean"))) == (0, 13), done.stdout
    assert {"502", "504"} <= {status for trial in done.report["operations"] for status in trial["statuses"]}


def test_a_request_that_never_reaches_the_upstream_proves_nothing(hunt):
    done = hunt("--location", f"return 200; proxy_pass http://{AT};", *QUICK)
    assert (done.returncode, "does not reach the fake upstream" in done.stdout) == (2, True), done.stdout


@pytest.mark.weekly
def test_all_runs_every_operation_that_applies_and_the_default_names_the_rest(hunt):
    flags = (
        "--load",
        "ngx_http_headers_more_filter_module.so",
        "--location",
        f"more_set_headers A:b; proxy_pass http://{AT};",
    )
    default, everything = (hunt(*flags, "--ops", "12", *more) for more in ((), ("--op", "all")))
    assert "Not run: hold, websocket, busy-reload, upstream, faults;" in default.stdout
    ran = {trial["operation"] for trial in everything.report["operations"]}
    assert (everything.returncode, ran >= {"get", "upstream", "faults", "busy-reload"}) == (0, True), everything.stdout
