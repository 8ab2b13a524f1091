import pytest

from tests.hunting.cases import HEALTHY, LEAKS, MODULE, conf_for, is_found

# A leak on each gauge but the arena's. Those of threads, large pool blocks and Lua are not in this table.
EACH_GAUGE = [
    *("file", "timer", "cleanup", "request", "cycle-byte", "malloc-16", "mmap", "slab-32", "own-pool"),
    *("realloc-byte", "mapped-file", "child", "temp-file"),
]


def runs(cases, *with_four_workers, kept=None):
    """ci/test runs only the one that is kept, if any, and ci/bench runs every case with four workers too."""
    pairs = [*((name, 1) for name in cases), *((name, 4) for name in with_four_workers)]
    rows = []
    for name, workers in pairs:
        marks = [] if (name, workers) == kept else [pytest.mark.weekly]
        rows.append(pytest.param(cases[name], workers, id=f"{name}-{workers}", marks=marks))
    return pytest.mark.parametrize(("case", "workers"), rows)


def assert_found_and_named(case, done):
    assert (done.returncode, done.report["verdict"]) == (1, "leak"), done.stdout
    assert is_found(case, done.report), done.stdout
    explained = {number for cause in done.report["causes"] for number in cause["findings"]}
    assert {cause["owner"] for cause in done.report["causes"]} == {MODULE}, done.stdout
    assert explained == set(range(len(done.gauges))), done.stdout


@runs(LEAKS, "file", "slab-32", "one-in-100", "reload-malloc", kept=("one-in-100", 1))
def test_the_leak_is_found_and_named(hunt, tmp_path, tls, case, workers):
    with conf_for(case, tmp_path, workers, tls) as arguments:
        assert_found_and_named(case, hunt(*arguments, "--op", case.op))


@pytest.mark.parametrize("name", EACH_GAUGE)
def test_a_brief_hunt_finds_and_names_a_leak_on_each_gauge(hunt_location, name):
    case = LEAKS[name]
    # A few hundred bytes are within the noise of the heap's size.
    options = {} if name == "realloc-byte" else {"ops": 100, "settle": 200}
    assert_found_and_named(case, hunt_location(case.location, http=case.http, **options))


def test_an_arena_is_found(hunt_location):
    """Its stack takes thousands of traced requests, so only the weekly row of the table asks for that."""
    done = hunt_location(LEAKS["arena"].location, trace=False)
    assert (done.returncode, is_found(LEAKS["arena"], done.report)) == (1, True), done.stdout


def test_the_healthy_twins_are_clean_together(hunt_location):
    twins = "cache-of-500", "freed-by-timer", "memory-twins", "arena-twins", "system-twins"
    done = hunt_location(" ".join(HEALTHY[name].location for name in twins), ignore=["blocking_calls"])
    assert (done.returncode, done.gauges, done.report["not_measured"]) == (0, [], {}), done.stdout


@pytest.mark.weekly
def test_a_cache_that_fills_in_each_of_four_workers_is_no_leak(hunt, tmp_path, tls):
    """Filling four caches with tours of `variety` takes over a minute, so ci/bench alone does that."""
    with conf_for(HEALTHY["cache-of-500"], tmp_path, 4, tls) as arguments:
        done = hunt(*arguments, "--op", "get,post,keepalive,abort,reload")
    assert (done.returncode, done.gauges, "Settled: get /" in done.stdout) == (0, [], True), done.stdout + done.stderr


@runs(HEALTHY, "proxy-keepalive")
def test_a_healthy_server_is_clean(hunt, tmp_path, tls, case, workers):
    with conf_for(case, tmp_path, workers, tls) as arguments:
        done = hunt(*arguments)
    assert (done.returncode, done.report["verdict"], done.gauges) == (0, "clean", []), done.stdout + done.stderr
    assert {trial["operation"] for trial in done.report["operations"]} >= {
        "get",
        "post",
        "keepalive",
        "abort",
        "reload",
    }
    assert done.report["not_measured"] == {}
