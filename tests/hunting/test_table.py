import pytest

from tests.hunting.cases import HEALTHY, LEAKS, conf_for, is_found


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("case", LEAKS.values(), ids=LEAKS)
def test_the_leak_is_found_and_named(hunt, tmp_path, tls, case, workers):
    with conf_for(case, tmp_path, workers, tls) as arguments:
        done = hunt(*arguments, "--op", case.op)
    assert (done.returncode, done.report["verdict"]) == (1, "leak"), done.stdout
    assert is_found(case, done.report), done.stdout


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("case", HEALTHY.values(), ids=HEALTHY)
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
