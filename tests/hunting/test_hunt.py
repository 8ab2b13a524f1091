import pytest

import proberlib
from tests import support


def test_any_callable_is_an_operation(serve):
    server = serve("leak none;", server="location /bad { leak timer; }")
    report = proberlib.hunt(server, lambda: server.get("/"))
    assert (report.verdict, report.findings, report.trials[0].observation.traffic.statuses.keys()) == (
        "clean",
        [],
        {200},
    )

    def visit(given):
        given.get("/bad")

    with pytest.raises(AssertionError, match=r"visit: worker timers \+1 per operation.*\n.*leaky_forgotten_timer"):
        proberlib.hunt(server, visit)


def test_without_check_the_report_is_returned(serve):
    report = proberlib.hunt(serve("leak cycle size=1;"), "get", check=False)
    assert [(f.gauge, f.per_op) for f in report.findings] == [("cycle_used", 1.0)]


@pytest.mark.weekly
def test_a_callable_that_reloads_is_paced_as_reloads(serve):
    server = serve("leak none;", http="leak_on_reload eventfd;")
    report = proberlib.hunt(server, server.reload, check=False)
    assert [(f.process, f.gauge) for f in report.findings] == [("master", "fds")]
    assert report.trials[0].observation.ops < 20


def test_an_operation_that_never_reaches_nginx_proves_nothing(serve):
    with pytest.raises(AssertionError, match=r"inconclusive\n.*must miss nginx"):
        proberlib.hunt(serve(), lambda: None)


@pytest.mark.parametrize("name", ["explore", "memcheck"])
def test_an_operation_that_boots_its_own_servers_is_refused_with_the_command_for_it(serve, name):
    with pytest.raises(proberlib.ProberError, match=f"proberlib hunt --op {name}"):
        proberlib.hunt(serve(), name, check=False)


def test_the_operations_own_error_is_passed_on(serve):
    with pytest.raises(FileNotFoundError):
        proberlib.hunt(serve(), lambda: open("/nonexistent"))  # noqa: SIM115


@pytest.mark.weekly
def test_a_driver_hunts_through_the_runner(run_scenario):
    driver = "import proberlib\nserver = proberlib.Server.current()\nproberlib.hunt(server, lambda: server.get('/'))\n"
    done = run_scenario(
        {"driver.py": driver, "nginx.conf": support.conf("leak malloc size=16;")}, "--load", support.LEAKY
    )
    assert done.returncode == 1
    assert " blocks of 32 bytes" in done.stderr
