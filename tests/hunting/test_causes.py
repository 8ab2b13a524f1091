"""How sightings become causes, and how a cause is worded."""

import pytest

from proberlib.hunting import wording
from proberlib.hunting.causes import Traced, group
from proberlib.hunting.findings import Finding, Key
from proberlib.hunting.results import Trial
from proberlib.hunting.sampler import Sample
from proberlib.hunting.suspects import convict
from proberlib.trace.stack import Frame, Halt, Leak


def own(function, line, offset=0):
    return Frame("foo.so", line * 16 + offset, function, "src/foo.c", line, origin="module")


def core(function):
    return Frame("nginx", len(function), function, origin="nginx")


def seen(*stack, operation="get", taken=8, size=128, ops=8, resource="heap block"):
    finding = Finding(operation, "worker", "heap_chunks", 1, [], 100, "/", unit="request")
    return Traced(Leak(resource, stack, taken, size), ops, "worker", (finding,))


SITE = (own("lookup", 88), own("handler", 131), core("ngx_http_core_content_phase"))


def test_one_fault_is_one_cause_however_nginx_came_to_it_and_whatever_it_called():
    libc = Frame("libc.so.6", 7, "fopen")
    (cause,) = group(
        [
            seen(*SITE, core("ngx_http_wait_request_handler")),
            seen(libc, *SITE, resource="descriptor", size=None),
            seen(*SITE, core("ngx_http_keepalive_handler"), operation="keepalive"),
        ]
    )
    assert wording.describe(cause) == [
        "leak in foo.so: 1 heap block of 16 bytes a request and 1 descriptor a request"
        f"   (get, keepalive)   [{cause.id}]",
        "    lookup     src/foo.c:88",
        "    handler    src/foo.c:131",
        "    ngx_http_core_content_phase",
    ]


def test_in_nginx_itself_the_way_the_event_arrived_does_not_split_a_cause():
    inner = (core("ngx_alloc"), core("ngx_http_static_handler"), core("ngx_http_core_content_phase"))
    (cause,) = group([seen(*inner, core("first")), seen(*inner, core("kept_alive"))])
    assert cause.owner == "nginx"


def test_two_callers_of_one_helper_and_two_lines_of_one_function_are_different_causes():
    stacks = [SITE, (own("lookup", 88), own("filter", 200)), (own("lookup", 95), *SITE[1:])]
    causes = group([seen(*stack) for stack in stacks])
    assert len({cause.id for cause in causes}) == 3
    assert [cause.accepted for cause in group([seen(*stack) for stack in stacks], [causes[0].id])] == [
        True,
        False,
        False,
    ]


def test_the_id_survives_a_rebuild_but_not_a_change_of_kind():
    rebuilt = (own("lookup.isra.0", 120, 3), own("handler", 170, 5), core("ngx_http_core_content_phase"))
    crash = Traced(Halt("crash", SITE, "SIGSEGV", 8), 1, "worker", ())
    assert group([seen(*SITE)])[0].id == group([seen(*rebuilt)])[0].id != group([crash])[0].id
    assert wording.headline(group([crash])[0]) == "crash in foo.so: SIGSEGV at address 0x8"


@pytest.mark.parametrize(
    ("amounts", "words"),
    [
        ({"taken": 3, "size": 3, "ops": 300}, "1 heap block of 1 byte in 100 requests"),
        ({"taken": 8, "size": 128, "ops": 12}, "1 heap block of 16 bytes in 1.5 requests"),
        ({"taken": 24, "size": 800}, "3 heap blocks of 100 bytes in all a request"),
        ({"taken": 0, "size": 8}, "a heap block that grows by 1 byte a request"),
        ({"taken": 16, "size": None, "resource": "child process"}, "2 child processes a request"),
    ],
)
def test_rates(amounts, words):
    assert wording.headline(group([seen(*SITE, **amounts)])[0]) == f"leak in foo.so: {words}"


def test_a_known_fault_is_not_hunted_at_length_again_and_a_new_one_beside_it_is(hunt_leak):
    done = hunt_leak("leak malloc; leak large on=post every=20;", "--op", "get,post,keepalive", "--settle", "1000")
    assert [trial["ops"] > 1000 for trial in done.report["operations"]] == [True, True, False]
    findings = done.report["findings"]
    assert [{findings[index]["operation"] for index in cause["findings"]} for cause in done.report["causes"]] == [
        {"get", "post", "keepalive"},
        {"post"},
    ]


def test_a_cache_beside_a_known_fault_is_not_convicted_with_it(hunt_leak):
    done = hunt_leak(
        "leak malloc; leak malloc on=post first=400 size=500; leak large on=post first=400;", "--op", "get,post"
    )
    assert len(done.report["causes"]) == 1, done.stdout


def test_a_leaked_request_is_one_cause(hunt_leak):
    done = hunt_leak("leak request;", "--op", "get")
    (cause,) = done.report["causes"]
    assert len(cause["findings"]) == len(done.report["findings"]) > 1
    assert "leaky_leak_handler" in done.stdout


@pytest.mark.parametrize("flags", [[], ["--no-trace"]])
@pytest.mark.parametrize("kind", ["crash", "hang"])
def test_a_crash_or_a_hang_is_called_one(hunt_leak, tmp_path, kind, flags):
    done = hunt_leak(f"leak {kind};", "--op", "get", "--html", "r.html", *flags, env={"PROBER_PROBE_TIMEOUT": "1"})
    assert (done.returncode, done.report["verdict"]) == (1, "leak")
    assert done.stdout.endswith(f"verdict: {kind}\n")
    assert f"<title>proberlib hunt: {kind}" in (tmp_path / "r.html").read_text()
    assert [cause["kind"] for cause in done.report["causes"]] == ([] if flags else [kind])


def test_a_leak_does_not_inherit_the_id_of_one_that_was_fixed_in_the_same_function():
    first, second = (seen(own("lookup", line)._replace(line_in_function=line - 80)) for line in (88, 95))
    moved = seen(own("lookup", 195)._replace(line_in_function=15))
    assert group([first, second])[1].id == group([second])[0].id == group([moved])[0].id != group([first])[0].id


def test_what_a_new_worker_inherits_is_no_finding_of_its_own(serve):
    keys = [Key("master", "heap_chunks"), Key("worker", "heap_chunks"), Key("worker", "heap_bytes")]
    snapshot = serve().snapshot()
    first, last = (Sample(ops, snapshot, dict.fromkeys(keys, (ops,))) for ops in (1, 11))
    findings = convict(Trial("reload"), keys, first, last, reloads=True, thorough=True)
    assert [(finding.process, finding.gauge) for finding in findings] == [("master", "heap_chunks")]
