"""prober_slope_check alone, through a module's probe, and under the runner, from outside."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests import support

LINE = r'# slope: "cycle_used" \d+ -> \d+ over 60 ops = {} total \(~{}/op\), {} 0/op over 60 ops\n'


@pytest.fixture(params=["alone", "under-the-runner"])
def check(request, serve, run_scenario):
    def check(location, words="cycle_used / 10 60 0", env=None, **parts):
        if request.param == "alone":
            server = serve(location, probe=True, **parts)
            return support.command("prober_slope_check", server.host, server.port, *words.split(), env=env)
        settings = "PROBER_ALLOW_MULTIWORKER=1 PROBER_ALLOW_LOG=."
        files = {
            "nginx.conf": support.conf(location, **parts),
            "driver.sh": f"prober_slope_check $AT {words}",
            "env": settings,
        }
        return run_scenario(files, "--load", support.LEAKY, env=env)

    return check


under_the_runner_weekly = pytest.mark.parametrize("check", ["alone", support.weekly("under-the-runner")], indirect=True)


def test_flat_passes_with_one_line(check):
    done = check("leak none;")
    assert done.returncode == 0
    assert re.fullmatch(LINE.format(0, 0, "within"), done.stdout)


def test_one_byte_in_all_fails_with_one_line(check):
    done = check("leak cycle size=1 every=50;")
    assert done.returncode == 1
    assert re.fullmatch(LINE.format(r"\+1", 1, "want <="), done.stdout)


def test_a_crash_that_resets_the_counters_fails(check):
    done = check("leak cycle; leak crash every=70;")
    assert done.returncode == 1
    assert "# slope: worker replaced" in done.stdout


@under_the_runner_weekly
def test_a_stimulus_that_times_out_fails(check):
    done = check("leak none delay=5000;", env={"PROBER_PROBE_TIMEOUT": "0.5"})
    assert done.returncode == 1
    assert "stimulus GET / failed during the warm-up: timed out" in done.stdout


@under_the_runner_weekly
def test_error_statuses_keep_the_verdict_and_add_a_line(check):
    done = check("return 404;")
    assert done.returncode == 0
    assert "404 x60" in done.stdout.splitlines()[1]


@under_the_runner_weekly
def test_a_falling_field_keeps_the_verdict_and_names_the_rising_one(check):
    done = check("leak connection;", "free / 10 60 0")
    assert done.returncode == 0
    assert 'check "connections_used"' in done.stdout.splitlines()[1]


@pytest.mark.parametrize(("leak", "status"), [("none", 0), ("cycle size=8", 1)])
def test_one_worker_is_never_compared_with_another(check, leak, status):
    done = check(f"leak {leak};", workers=4, listen="reuseport")
    assert done.returncode == status
    assert f"= {'+480' if status else 0} total" in done.stdout


@pytest.mark.parametrize("field", ["nonsense", support.weekly("flavor"), support.weekly("slab_used")])
def test_a_field_with_no_number_fails_by_name(check, field):
    done = check("leak none;", f"{field} / 0 5 0")
    assert done.returncode == 1
    assert (
        done.stdout
        == f'# slope: field "{field}" unavailable at baseline (sentinel or absent) -- cannot measure a slope over it\n'
    )


def test_evidence_goes_to_stderr(run_scenario):
    files = {"nginx.conf": support.conf("leak eventfd;"), "driver.sh": "prober_slope_check $AT fds / 10 60 0"}
    for env in ({"PROBER_MODULE": str(support.LEAKY)}, support.LEAKY_PROBE):
        done = run_scenario(files, env=env)
        assert len(done.stdout.splitlines()) == 1
        assert "# 60 descriptors: eventfd" in done.stderr


def test_the_sentinel_of_a_starved_probe_is_not_flat(serve):
    server = serve("leak file;", probe=True, main="worker_rlimit_nofile 32;")
    done = support.command("prober_slope_check", server.host, server.port, "fds", "/", 0, 60, 100)
    assert done.returncode == 1
    assert re.fullmatch(r'# slope: field "fds" unavailable at sample \d+ \(sentinel or absent\)\n', done.stdout)


def test_another_servers_port_is_not_measured_by_ours(serve, run_scenario):
    other = serve("leak cycle;", probe=True)
    done = run_scenario({"driver.sh": f"prober_slope_check 127.0.0.1 {other.port} cycle_used / 10 60 0"})
    assert (done.returncode, "+3840 total" in done.stdout) == (1, True), done


def test_a_server_that_is_down_fails(serve):
    server = serve()
    server.stop()
    done = support.command("prober_slope_check", server.host, server.port, "fds", "/", 1, 5, 0)
    assert (done.returncode, done.stdout) == (1, "# slope: probe unreadable at baseline\n")


@pytest.mark.parametrize(
    ("pid_at", "status"), [(lambda n: n % 2, 0), (lambda n: n > 5, 1)], ids=["two-workers", "replaced"]
)
def test_workers_that_proc_does_not_show_are_told_apart_by_their_answers(pid_at, status):
    probes = iter(range(10_000))

    class Container(BaseHTTPRequestHandler):
        def do_GET(self):
            worker = pid_at(next(probes)) if self.path == "/__probe" else 0
            self.wfile.write(
                b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps({"pid": 2**30 + worker, "fds": 9 + worker}).encode()
            )

    with HTTPServer(("127.0.0.1", 0), Container) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        done = support.command("prober_slope_check", *server.server_address, "fds", "/", 0, 11, 0)
        server.shutdown()
    assert (done.returncode, "worker replaced" in done.stdout) == (status, bool(status))


@pytest.mark.parametrize("tail", [["abc"], ["0kB"], [""], [], ["1e3"], ["nan"], ["0", "extra"]], ids=str)
def test_a_bad_bound_is_a_usage_error(serve, tail):
    server = serve()
    done = support.command("prober_slope_check", server.host, server.port, "fds", "/", 1, 5, *tail)
    assert (done.returncode, done.stdout) == (64, "")
    assert done.stderr.startswith("prober_slope_check: ")


def test_no_samples_fails_as_in_the_shell_harness(serve):
    server = serve()
    done = support.command("prober_slope_check", server.host, server.port, "fds", "/", 1, 0, 0)
    assert (done.returncode, done.stdout) == (1, "# slope: SAMPLES must be >= 1 (got 0)\n")
