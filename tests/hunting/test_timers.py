import pytest

import proberlib
from tests import support
from tests.support import weekly

QUICK = ("--ops", "100", "--settle", "200")


@pytest.mark.weekly
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(("kind", "gauges"), [("cycle size=928", ["cycle_used"]), ("none", [])])
def test_a_periodic_timer_is_run_by_default(hunt, tmp_path, kind, gauges, workers):
    (tmp_path / "a.conf").write_text(support.conf(f"leak {kind} on=period;", workers=workers))
    done = hunt("a.conf", "--load", support.LEAKY, *QUICK)
    assert "timers" in [trial["operation"] for trial in done.report["operations"]]
    assert (done.returncode, len(done.report["causes"])) == (len(gauges), len(gauges)), done.stdout
    found = [(f["gauge"], f["per_op"]) for f in done.report["findings"] if f["operation"] == "timers"]
    assert found == [(gauge, 928) for gauge in gauges]


def test_a_default_hunt_of_a_healthy_module_runs_its_timer_beside_the_other_operations(hunt_leak):
    done = hunt_leak("leak none on=period;", "--ops", "20")
    assert (done.returncode, done.gauges, done.report["not_measured"]) == (0, [], {}), done.stdout
    ran = {trial["operation"] for trial in done.report["operations"]}
    assert ran >= {"get", "post", "keepalive", "abort", "timers", "reload", "variety", "explore"}


def test_without_a_pending_timer_it_does_not_apply(hunt):
    done = hunt("--location", support.OK, "--op", "timers")
    assert (done.returncode, done.report["operations"]) == (2, [])
    assert done.report["not_run"] == [{"operation": "timers", "path": "/", "reason": "no worker has a timer pending"}]


@pytest.mark.parametrize("main", ["", weekly("timer_resolution 100ms;"), "master_process off;"])
def test_from_python_the_server_is_unharmed(serve, main):
    server = serve("leak malloc on=period;", main=main)
    report = proberlib.hunt(server, "timers", ops=50, settle=50, check=False)
    assert [(finding.gauge, finding.per_op) for finding in report.findings] == [("heap_chunks", 1)]
    assert (server.get().status, server.snapshot("timers")["timers"]) == (200, 1)
    server.check_log()
