"""`--op faults`: each way to mishandle a failed call is named, with both stacks, and a careful module is clean."""

import shlex

import pytest

import proberlib
from tests import support
from tests.hunting.test_real_leaks import require_known_version
from tests.modules import compiled
from tests.support import weekly
from tests.trace.conftest import line_of

ZONE = "leaky_zone z 1m;"
ECHO = support.MODULES / "ngx_http_echo_module.so"


def functions(stack):
    return [frame.get("function") for frame in stack]


def test_a_careful_module_is_clean_and_sees_the_errno_of_the_real_call(hunt_location):
    done = hunt_location("leak careful; leak remember;", "faults", http=ZONE)
    assert done.returncode == 0, done.stdout
    in_request, in_reload = (trial["sites"] for trial in done.report["operations"])
    assert in_request["found"] == in_request["tried"] == in_request["handled"] >= 40
    assert in_reload["handled"] == in_reload["found"] > 0
    assert f"Call sites: {in_request['found'] + in_reload['found']} found" in done.stdout


@pytest.mark.parametrize(
    ("plant", "kind", "failed", "where"),
    [
        ("unchecked", "crash", "ngx_palloc(", "unchecked[0] = 1;"),
        weekly("unchecked_once", "crash", "ngx_palloc(ngx_cycle", "table[0] = 1;"),
        weekly("poisoned", "crash", "ngx_palloc(", "spare[0] = 1;"),
        weekly("late", "crash", "ngx_palloc(", "dead[0] = 1;"),
        ("unfreed", "leak", "ngx_pnalloc(", "malloc(LEAKY_BLOCK)"),
        weekly("unclosed", "leak", "read(unclosed", 'open("/dev/zero"'),
        weekly("unreturned", "leak", "ngx_pool_cleanup_add(", "ngx_slab_alloc("),
        weekly("unfinished", "leak", "ngx_palloc(", "r->main->count++"),
        weekly("locked", "leak", "ngx_slab_alloc_locked(", "ngx_shmtx_lock("),
        weekly("stuck", "hang", "ngx_pcalloc(", "while (awaited == NULL)"),
    ],
)
def test_each_mishandling_is_one_cause_with_both_stacks(serve, plant, kind, failed, where):
    env = {"PROBER_PROBE_TIMEOUT": "1"} if plant in ("locked", "stuck") else {}
    server = serve(f"leak {plant};", http=ZONE, env=env)
    report = proberlib.hunt(server, "faults", fail_in=f"leaky_{plant}", check=False)
    [cause] = report.causes
    assert (cause.kind, report.unexplained) == (kind, [])
    assert failed in line_of(cause.failed[0])
    assert where in line_of(cause.source_line)
    assert server.get().status == 200
    assert not list(server.prefix.rglob("core*"))


def test_a_client_that_gets_no_answer_after_a_failure_is_a_finding_though_nothing_leaks(serve):
    server = serve("mute;", load=[compiled("mute", "-O2")], env={"PROBER_PROBE_TIMEOUT": "2"})
    report = proberlib.hunt(server, "faults", fail_in="mute_handler", check=False)
    assert [finding.gauge for finding in report.findings] == ["unanswered"], report.in_words()
    assert [(cause.kind, cause.failed[0].function) for cause in report.causes] == [("hang", "mute_handler")]


@pytest.mark.weekly
def test_it_goes_on_after_a_crash_and_the_command_replays_one_site(hunt_leak, tmp_path):
    done = hunt_leak("leak unchecked; leak unclosed;", "--op", "faults")
    assert [cause["kind"] for cause in done.report["causes"]] == ["crash", "leak"]
    crash = done.report["causes"][0]
    assert (crash["failure"], functions(crash["failed"])[0]) == ("ngx_palloc failed with ENOMEM", "leaky_unchecked")
    again = support.command(*shlex.split(crash["replay"]), cwd=tmp_path)
    assert (again.returncode, f"[{crash['id']}]" in again.stdout) == (1, True), again
    assert "Call sites: 1 found, 1 tried, 0 handled." in again.stdout


@pytest.mark.parametrize(("plant", "kind"), [("unchecked_at_load", "crash"), weekly("unclosed_at_load", "leak")])
def test_the_loading_of_the_conf_is_swept_too(hunt_location, plant, kind):
    done = hunt_location("leak none;", "faults", http=f"leak_on_reload {plant};")
    [cause] = done.report["causes"]
    assert (cause["kind"], functions(cause["stack"])[0]) == (kind, f"leaky_{plant}")
    assert [(finding["way"], finding["process"]) for finding in done.report["findings"]] == [("reload", "master")]


@pytest.mark.weekly
def test_a_leak_that_needs_no_failure_is_not_blamed_on_one_and_hides_none(hunt_leak):
    flags = "--op", "faults", "--fail-in", "leaky_unfreed", "--ignore", "blocking_calls,missing_locks"
    done = hunt_leak("leak inlined; leak unfreed;", *flags)
    assert [functions(cause["failed"])[0] for cause in done.report["causes"]] == ["leaky_unfreed"], done.stdout
    assert "heap_chunks grew even when nothing failed" in done.stdout


@pytest.mark.parametrize("flags", [(), weekly(("--request", "a.http")), weekly(("--load", support.LEAKY))])
def test_no_site_at_all_is_inconclusive(hunt, tmp_path, flags):
    (tmp_path / "a.http").write_text("GET / HTTP/1.1\nHost: a\n\n")
    done = hunt("--location", support.OK, "--op", "faults", "--ops", "20", *flags)
    assert (done.returncode, "--fail-in" in done.stdout) == (2, True), done.stdout


def test_fail_in_needs_the_operation(hunt):
    done = hunt("--location", support.OK, "--fail-in", "nginx")
    assert (done.returncode, "need --op faults" in done.stderr) == (2, True)


@pytest.mark.weekly
def test_nginxs_own_proxy_survives_every_failure_of_a_request(hunt):
    flags = ("--op", "faults", "--fail-in", "ngx_process_events_and_timers")
    done = hunt("--location", "proxy_pass http://127.0.0.1:@BACKEND_PORT@;", *flags)
    assert (done.returncode, done.report["operations"][0]["sites"]["handled"] > 40) == (0, True), done.stdout


@pytest.mark.weekly
def test_debians_echo_module_crashes_and_its_set_misc_does_not(hunt):
    require_known_version()
    location = "echo a $args; echo_location /ok; } location /ok { return 200;"
    [cause] = hunt("--load", ECHO, "--location", location, "--op", "faults").report["causes"]
    assert (cause["owner"], functions(cause["failed"])[0]) == (ECHO.name, "ngx_http_echo_create_ctx")

    modules = [
        word for name in ("ndk_http", "ngx_http_set_misc") for word in ("--load", support.MODULES / f"{name}_module.so")
    ]
    flags = ("--location", "set_md5 $sum $uri; return 200 $sum;", "--fail-in", "ngx_http_core_rewrite_phase")
    assert hunt(*modules, *flags, "--op", "faults").returncode == 0
