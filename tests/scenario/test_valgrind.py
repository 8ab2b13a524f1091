"""What counters cannot see: memcheck and a real ASan build, each green when healthy and red on a planted fault."""

import pytest

from tests import support

needs_valgrind = support.needs("valgrind")
LEAKY = ("--load", support.LEAKY)
ASAN = ("--load", support.LEAKY_ASAN)
ONE_REQUEST = "prober_stimulus_get $AT /; echo 1..1; echo ok 1"


def reason(done):
    return done.outcomes["outcomes"][0].get("reason", "")


@pytest.mark.weekly
@needs_valgrind
def test_a_healthy_module_is_green_and_the_rss_check_skips_visibly(run):
    done = run("rss-slope", "fd-starve", "--valgrind", *LEAKY, "--location", "leak none; if ($uri ~ ^/x) { }")
    assert done.returncode == 0, done
    assert done.stdout.endswith("# 1 passed, 0 failed, 1 skipped; checks skipped: 1 in rss-slope\n")


@needs_valgrind
@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (("--location", "leak use_after_free;"), "Invalid read of size 1, at leaky_plant_use_after_free"),
        support.weekly(("--http", "leak_at_startup 100;"), "100 bytes in 1 blocks are definitely lost, at leaky_"),
    ],
)
def test_a_fault_that_only_valgrind_sees(run, fault, finding):
    assert run("conn-delta", *LEAKY, *fault).returncode == 0
    done = run("conn-delta", "--valgrind", *LEAKY, *fault)
    assert (done.returncode, done.red) == (1, []), done
    assert reason(done).startswith(f"valgrind reported errors: {finding}")
    assert "ngx_alloc" not in done.stdout, "nginx's own start-up blocks are excused"


@needs_valgrind
def test_a_killed_worker_is_not_clean(run_scenario):
    files = {
        "env": "PROBER_ALLOW_LOG='exited on signal 9'",
        "driver.sh": f'prober_signal_wait KILL "$(prober_probe_pid $AT)" $AT 5000; {ONE_REQUEST}',
    }
    done = run_scenario(files, "--valgrind")
    assert (done.returncode, reason(done)) == (1, "valgrind did not finish its check"), done


@needs_valgrind
def test_a_server_that_slipped_out_from_under_valgrind_is_not_clean(run_scenario):
    done = run_scenario({"env": "unset PROBER_VALGRIND", "driver.sh": ONE_REQUEST}, "--valgrind")
    assert (done.returncode, reason(done)) == (1, "valgrind wrote no log"), done


@pytest.mark.weekly
@needs_valgrind
def test_a_worker_may_take_longer_to_exit_than_its_master_would_allow(run_scenario, tmp_path):
    # The sleep is the fault: a leak check that outlasts the master's 1.5 s of patience.
    files = {
        "env": f'mkfifo {tmp_path}/worker; (read -r pid <{tmp_path}/worker; sleep 2.5; kill -CONT "$pid") &',
        "driver.sh": f'pid=$(prober_probe_pid $AT); kill -STOP "$pid"; echo "$pid" >{tmp_path}/worker; echo ok',
    }
    done = run_scenario(files, "--valgrind")
    assert done.returncode == 0, done


def test_missing_valgrind_is_an_error_with_its_cure(run, tmp_path):
    done = run("conn-delta", "--valgrind", env={"PATH": str(tmp_path)})
    assert (done.returncode, done.stdout) == (2, "")
    assert "apt-get install valgrind" in done.stderr


@pytest.mark.weekly
def test_under_asan_the_rss_check_skips_visibly_and_no_address_limit_is_set(run):
    done = run("rss-slope", "backpressure", *ASAN, "--location", "leak none;", "--max-memory", "1G")
    assert done.returncode == 0, done
    assert done.stdout.endswith("checks skipped: 1 in rss-slope\n")
    assert {outcome["memory"]["mechanism"] for outcome in done.outcomes["outcomes"]} <= {"watchdog", "cgroup"}


def test_the_sanitizer_gate_alone_catches_a_use_after_free(run_scenario):
    files = {"nginx.conf": support.conf("leak use_after_free;"), "env": "PROBER_ALLOW_LOG=.", "driver.sh": ONE_REQUEST}
    done = run_scenario(files, *ASAN)
    assert (done.returncode, reason(done)) == (1, "a sanitizer reported an error"), done
    assert "heap-use-after-free" in done.stdout
    assert "leaky_plant_use_after_free" in done.stdout
