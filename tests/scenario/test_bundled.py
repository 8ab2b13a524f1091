"""The bundled pressure scenarios: green on healthy modules, red on a planted leak, red when the pressure fails."""

import pytest

from tests import support
from tests.scenario.copies import Copy, run_together
from tests.scenario.drivers import both_sources, probe_module_weekly

SIX = ("conn-delta", "soak-delta", "open-conns", "backpressure", "alloc-per-request", "reload-cycle")
LEAKS_WHEN_LATE = "proxy_pass http://127.0.0.1:@BACKEND_PORT@; error_page 504 @late; } location @late { leak malloc;"


def assert_all_green(result):
    assert result.returncode == 0 and result.outcomes["summary"]["passed"] == len(SIX), result
    assert "SKIP" not in result.stdout and "warning" not in result.stdout, result


@probe_module_weekly
def test_green_as_they_come(run, source):
    assert_all_green(run(*SIX, "--jobs", "2", env=source))


@pytest.mark.weekly
@pytest.mark.parametrize(
    "flags",
    [
        ("--load", "ngx_http_echo_module.so", "--location", "echo hello; echo_flush; echo $request_uri;"),
        ("--load", "ngx_http_headers_more_filter_module.so", "--http", "more_set_headers 'Server: other';"),
        ("--load", "ngx_http_fancyindex_module.so", "--location", "fancyindex on; index absent;"),
        ("--location", "root html;"),
    ],
    ids=["echo", "headers-more", "fancyindex", "static-file"],
)
def test_green_on_real_modules(run, flags):
    assert_all_green(run(*SIX, "--jobs", "2", *flags))


@pytest.mark.weekly
@both_sources
def test_green_on_a_module_that_frees_by_timer(run, source):
    flags = ("--jobs", "2", "--load", support.LEAKY, "--location", "leak deferred hold=300;")
    result = run(*SIX, "fd-starve", "rss-slope", *flags, env=source)
    assert (result.returncode, result.outcomes["summary"]["passed"]) == (0, 8), result


@pytest.mark.weekly
def test_the_scenarios_of_error_paths_are_green_on_a_careful_module(run):
    result = run(
        "error-paths", "upstream-faults", "--jobs", "2", "--load", support.LEAKY, "--location", "leak careful;"
    )
    assert (result.returncode, result.outcomes["summary"]["passed"]) == (0, 2), result


@pytest.mark.weekly
@both_sources
def test_the_soak_watches_shared_zones(run, source):
    zone = ("soak-delta", "--load", support.LEAKY, "--http", "leaky_zone z 1m;", "--location")
    assert run(*zone, "leak slab first=1;", env=source).returncode == 0
    result = run(*zone, "leak slab every=500;", env=source)
    assert result.red == [2] and "shm_bytes" in result.stdout, result


@pytest.mark.weekly
def test_green_on_a_proxy_that_keeps_its_upstream_connections(run, serve):
    http = f"upstream app {{ server 127.0.0.1:{serve().port}; keepalive 4; }}"
    location = 'proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection "";'
    assert_all_green(run(*SIX, "--jobs", "2", "--http", http, "--location", location))


# The scenario, the flag and the directives that plant a leak, the tests that turn red, and a word of the reason.
# Every check for a leak has its control here, or in test_fd_starve.py.
LEAKS = [
    ("conn-delta", "--location", "leak socket;", [2], "fds"),
    ("open-conns", "--location", "leak connection;", [2], "connections.free"),
    ("soak-delta", "--location", "leak cycle every=500;", [2], "cycle_used"),
    ("backpressure", "--location", "leak malloc;", [3, 4], "heap_chunks"),
    ("rss-slope", "--location", "leak mmap;", [3], "mapped_kb"),
    ("error-paths", "--location", "leak unfreed;", [1], "leaky_unfreed"),
    ("alloc-per-request", "--location", "leak large;", [2, 3], "cycle_used"),
    ("reload-cycle", "--http", "leak_on_reload file;", [2, 3], "fds"),
    ("reload-cycle", "--http", "leak_on_reload malloc;", [3, 4], "heap_chunks"),
    ("upstream-faults", "--location", LEAKS_WHEN_LATE, [4], "not ok 4 - stall on /"),
]
FURTHER_LEAKS = [
    ("conn-delta", "--location", "leak timer;", [2], "leaky_forgotten_timer"),
    ("conn-delta", "--location", "leak deferred hold=150; leak timer;", [2], "leaky_forgotten_timer"),
    ("open-conns", "--location", "leak deferred hold=150; leak timer;", [2], "leaky_forgotten_timer"),
    ("backpressure", "--location", "leak cycle;", [3], "cycle_used"),
    ("soak-delta", "--location", "leak malloc every=500;", [2], "heap_chunks"),
    ("soak-delta", "--location", "leak thread every=500;", [2], "threads"),
    ("conn-delta", "--location", "leak mmap;", [2], "mapped_kb"),
    ("fd-starve", "--location", "leak mmap;", [6], "mapped_kb"),
    ("reload-cycle", "--http", "leak_on_reload cycle;", [2, 3], "cycle_used"),
]
# For each scenario: a file, the text in it to replace, the text that keeps the pressure away, and a word of the reason.
WITHOUT_PRESSURE = {
    "conn-delta": ("nginx.conf", "@PROBER_LOCATION@", "return 404;", "404"),
    "alloc-per-request": ("nginx.conf", "@PROBER_LOCATION@", "return 500;", "500"),
    "rss-slope": ("nginx.conf", "@PROBER_LOCATION@", "return 444;", "have -1"),
    "soak-delta": ("nginx.conf", "keepalive_requests 1000", "keepalive_requests 100", "served=301"),
    "open-conns": ("nginx.conf", "@PORT@", "@PORT@ deferred", "connections.free"),
    "backpressure": ("nginx.conf", "keepalive_requests 1000000", "keepalive_timeout 0", "never blocked"),
    "reload-cycle": ("driver.py", "    server.reload()\n", "", "the generation advanced by [0, 0, 0, 0]"),
}
# What the batch changes in the drivers that hunt. The weekly test runs them as they are.
SHORTER_HUNTS = {
    "error-paths": (
        "driver.py",
        'fail_in="ngx_process_events_and_timers"',
        'fail_in="leaky_unfreed", ops=10, settle=20',
    ),
    "upstream-faults": ("driver.py", "ops=40", "ops=10, settle=20, trace=False"),
}


@pytest.fixture(scope="module")
def controls(tmp_path_factory):
    copies = {}
    for name, flag, leak, _, _ in LEAKS:
        variable = f"PROBER_{flag.removeprefix('--').upper()}"
        copies[name, leak] = Copy(name, {variable: leak}, SHORTER_HUNTS.get(name))
    for name, (file, old, new, _) in WITHOUT_PRESSURE.items():
        copies[name, "no pressure"] = Copy(name, edit=(file, old, new))
    return run_together(tmp_path_factory.mktemp("controls"), copies)


@pytest.mark.parametrize("row", LEAKS, ids=lambda row: row[0])
def test_each_check_for_a_leak_can_turn_red(controls, row):
    name, _, leak, red, reason = row
    ending = controls[name, leak]
    assert (ending.status, ending.red, reason in ending.log) == ("failed", red, True), ending.log


@pytest.mark.parametrize("name", WITHOUT_PRESSURE)
def test_pressure_that_never_came_turns_it_red(controls, name):
    *_, reason = WITHOUT_PRESSURE[name]
    ending = controls[name, "no pressure"]
    assert (ending.status, reason in ending.log) == ("failed", True), ending.log


@pytest.mark.weekly
@pytest.mark.parametrize(("name", "flag", "leak", "red", "reason"), LEAKS + FURTHER_LEAKS)
@both_sources
def test_a_planted_leak_turns_it_red(run, name, flag, leak, red, reason, source):
    result = run(name, "--load", support.LEAKY, flag, leak, env=source)
    assert (result.returncode, result.red) == (1, red) and reason in result.stdout + result.stderr, result
