"""How sightings become causes, and how a cause is worded."""

import pytest

from proberlib.trace.stack import Frame, Halt, Leak
from proberlib.verdict import causes as grouping
from proberlib.verdict import wording
from proberlib.verdict.causes import Excuses, Sighting
from proberlib.verdict.findings import Finding
from tests.verdict.made_up import IN_MODULE, core, own


def group(sightings, accept=()):
    return grouping.group(sightings, Excuses(accept))


def seen(*stack, operation="get", taken=8, size=128, ops=8, resource="heap block"):
    finding = Finding(operation, "worker", "heap_chunks", 1, [], 100, "/", unit="request")
    return Sighting(Leak(resource, stack, taken, size), ops, "worker", (finding,))


def test_one_bug_is_one_cause_however_nginx_came_to_it_and_whatever_it_called():
    libc = Frame("libc.so.6", 7, "fopen")
    (cause,) = group(
        [
            seen(*IN_MODULE, core("ngx_http_wait_request_handler")),
            seen(libc, *IN_MODULE, resource="descriptor", size=None),
            seen(*IN_MODULE, core("ngx_http_keepalive_handler"), operation="keepalive"),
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
    stacks = [IN_MODULE, (own("lookup", 88), own("filter", 200)), (own("lookup", 95), *IN_MODULE[1:])]
    causes = group([seen(*stack) for stack in stacks])
    assert len({cause.id for cause in causes}) == 3
    assert [cause.accepted for cause in group([seen(*stack) for stack in stacks], [causes[0].id])] == [
        True,
        False,
        False,
    ]


def test_the_id_survives_a_rebuild_but_not_a_change_of_kind():
    rebuilt = (own("lookup.isra.0", 120, 3), own("handler", 170, 5), core("ngx_http_core_content_phase"))
    crash = Sighting(Halt("crash", IN_MODULE, "SIGSEGV", 8), 1, "worker", ())
    assert group([seen(*IN_MODULE)])[0].id == group([seen(*rebuilt)])[0].id != group([crash])[0].id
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
    assert wording.headline(group([seen(*IN_MODULE, **amounts)])[0]) == f"leak in foo.so: {words}"


def test_a_leak_does_not_inherit_the_id_of_one_that_was_fixed_in_the_same_function():
    first, second = (seen(own("lookup", line)._replace(line_in_function=line - 80)) for line in (88, 95))
    moved = seen(own("lookup", 195)._replace(line_in_function=15))
    assert group([first, second])[1].id == group([second])[0].id == group([moved])[0].id != group([first])[0].id
