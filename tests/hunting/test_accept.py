"""An accepted cause is shown, passes, and hides nothing."""

import pytest

import proberlib
from tests.support import weekly

QUICK = {"ops": 200, "settle": 500}
FLAGS = ("--op", "get", "--ops", "200", "--settle", "500")


def functions(cause):
    return [frame.get("function") for frame in cause["stack"]]


def failing(done):
    return [cause for cause in done.report["causes"] if not cause["accepted"]]


def test_a_cause_is_accepted_by_its_id_its_owner_or_a_function(hunt_location):
    red = hunt_location("leak malloc;", **QUICK)
    (cause,) = red.report["causes"]
    assert (red.returncode, cause["accepted"]) == (1, False)
    for pattern in cause["id"], "ngx_http_leaky_*.so", "leaky_plant_mal*":
        done = hunt_location("leak malloc;", **QUICK, accept=pattern)
        assert (done.returncode, done.report["verdict"], done.report["causes"][0]["accepted"]) == (0, "clean", True)
        assert f"[{cause['id']}]   accepted" in done.stdout
        assert "rules out" not in done.stdout


def test_accepting_nginx_does_not_excuse_a_module_and_is_mentioned_as_unused(hunt_location):
    done = hunt_location("leak malloc;", **QUICK, accept="nginx")
    assert done.returncode == 1
    assert "Unused: --accept nginx matched no cause." in done.stdout


@pytest.mark.parametrize(
    ("known", "other", "function"),
    [
        weekly("malloc", "large every=100", "leaky_plant_large"),
        weekly("large", "malloc every=100", "leaky_plant_malloc"),
        weekly("cleanup", "cycle size=1", "leaky_plant_cycle"),
        weekly("cycle size=900", "malloc size=16 every=50", "leaky_plant_malloc"),
        weekly("malloc", "mmap every=100", "leaky_plant_mmap"),
        ("file", "eventfd every=50", "leaky_plant_eventfd"),
    ],
)
def test_an_accepted_cause_hides_no_other(hunt_location, known, other, function):
    accept = f"leaky_plant_{known.split()[0]}"
    done = hunt_location(f"leak {known}; leak {other};", **QUICK, accept=accept)
    assert done.returncode == 1, done.stdout
    assert [function in functions(cause) for cause in failing(done)] == [True], done.stdout
    assert hunt_location(f"leak {known};", **QUICK, accept=accept).returncode == 0


@pytest.mark.weekly
def test_an_accepted_cause_does_not_hide_a_buffer_that_doubles(hunt_location):
    done = hunt_location("leak malloc size=40; leak doubling;", accept="leaky_plant_malloc")
    assert (done.returncode, "heap_bytes" in done.gauges) == (1, True), done.stdout


def test_a_finding_without_a_stack_cannot_be_accepted(hunt_location):
    done = hunt_location("leak malloc;", **QUICK, accept="*", trace=False)
    assert (done.returncode, done.report["causes"], done.gauges) == (1, [], ["heap_chunks"])


def test_an_accepted_cause_does_not_vouch_for_refused_requests(hunt_location):
    location = "leak malloc; limit_req zone=rate; error_page 503 @refused; } location @refused { leak malloc;"
    zone = "limit_req_zone $binary_remote_addr zone=rate:1m rate=1r/m;"
    done = hunt_location(location, http=zone, **QUICK, accept="ngx_http_leaky_module.so")
    assert (done.returncode, done.report["verdict"]) == (2, "inconclusive"), done.stdout


def test_patterns_come_from_setup_cfg(hunt_leak, tmp_path):
    (tmp_path / "setup.cfg").write_text("[proberlib]\naccept =\n    leaky_plant_malloc\n    leaky_plant_mmap\n")
    done = hunt_leak("leak malloc; leak mmap;", *FLAGS)
    assert (done.returncode, [cause["accepted"] for cause in done.report["causes"]]) == (0, [True, True])


def test_from_python(serve):
    server = serve("leak malloc size=16;")
    with pytest.raises(
        AssertionError, match=r"1 heap block of 16 bytes an operation.*\n.*leaky_lose_block +memory.c:\d+"
    ):
        proberlib.hunt(server, lambda: server.get("/"), settle=200)
    report = proberlib.hunt(server, settle=200, accept="leaky_lose_block")
    assert [(cause.kind, cause.owner, cause.accepted) for cause in report.causes] == [
        ("leak", "ngx_http_leaky_module.so", True)
    ]
    assert proberlib.hunt(server, settle=200, trace=False, check=False).causes == []


@pytest.mark.weekly
def test_the_id_that_the_release_gave_a_leaked_request_still_accepts_it(hunt_location):
    """That id is made of the handler's name alone."""
    done = hunt_location("leak request;", **QUICK, accept="db9e5a")
    [cause] = done.report["causes"]
    assert (cause["accepted"], functions(cause)[0], cause["id"] != "db9e5a") == (True, "leaky_plant_request", True)
