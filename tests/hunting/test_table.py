import pytest

from tests.hunting.cases import HEALTHY, LEAKS, MODULE, conf_for, is_found


def runs(cases, *with_four_workers):
    """ci/bench runs every case with four workers too."""
    pairs = [*((name, 1) for name in cases), *((name, 4) for name in with_four_workers)]
    return pytest.mark.parametrize(("case", "workers"), [pytest.param(cases[n], w, id=f"{n}-{w}") for n, w in pairs])


@runs(LEAKS, "file", "slab-32", "one-in-100", "reload-malloc")
def test_the_leak_is_found_and_named(hunt, tmp_path, tls, case, workers):
    with conf_for(case, tmp_path, workers, tls) as arguments:
        done = hunt(*arguments, "--op", case.op)
    assert (done.returncode, done.report["verdict"]) == (1, "leak"), done.stdout
    assert is_found(case, done.report), done.stdout
    explained = {number for cause in done.report["causes"] for number in cause["findings"]}
    assert {cause["owner"] for cause in done.report["causes"]} == {MODULE}, done.stdout
    assert explained == set(range(len(done.gauges))), done.stdout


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
