"""Each kind of leak is put down to the line that takes it, and nothing else is."""

import pytest

import proberlib
from tests import support
from tests.support import weekly
from tests.trace.conftest import line_of, only_cause

KINDS = {
    "malloc size=16": ("heap block", "malloc(size)", 16, ""),
    "file path=/etc/passwd": ("descriptor", "open(rule->path", None, "/etc/passwd"),
    "eventfd": ("descriptor", "eventfd(0, 0)", None, "eventfd"),
    "pipe": ("descriptor", "pipe(ends)", None, "pipe"),
    "stream": ("descriptor", "fopen(", None, "/dev/null"),
    "parent": ("heap block", "calloc(2,", 16, ""),
    "timer": ("timer", "ngx_add_timer(", None, ""),
    "cleanup": ("cleanup handler", "ngx_pool_cleanup_add(ngx_cycle", None, "the cycle pool"),
    "cycle size=1": ("pool allocation", "ngx_pnalloc(", 1, "the cycle pool"),
    "large": ("pool allocation", "ngx_pnalloc(", 8192, "the cycle pool"),
    "slab": ("slab slot", "ngx_slab_alloc(", 32, ""),
    "mmap": ("mapping", "mmap(", 4096, ""),
    "thread": ("thread", "pthread_create(", None, ""),
    "connection": ("connection", "ngx_get_connection(", None, ""),
}


def sighting(report):
    (traced,) = only_cause(report).sightings
    return traced


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_one_cause_with_its_line_rate_and_size(trace, kind):
    resource, code, size, detail = KINDS[kind]
    traced = sighting(trace(f"leak {kind};", http="leaky_zone z 1m;"))
    leak = traced.what
    assert (leak.resource, leak.taken, leak.size, leak.detail) == (
        resource,
        traced.ops,
        size and size * leak.taken,
        detail,
    )
    assert code in line_of(leak.stack[0])
    assert leak.stack[-1].function == "main"
    assert traced.ops < 10, "a leak on every request needs only a few"


def test_a_leaked_request_is_one_cause_that_names_its_increment_even_once_the_slots_have_run_out(trace):
    report = trace("leak request;", events="worker_connections 64;")
    assert {"connections_used", "fds", "exhaustion"} <= {finding.gauge for finding in report.findings}
    leak = sighting(report).what
    assert leak.resource == "request"
    assert leak.stack[0].function == "leaky_plant_request"


def test_a_leaked_request_does_not_swallow_a_block_that_its_handler_loses(trace):
    report = trace("leak request; leak inlined;")
    assert sorted(cause.sightings[0].what.resource for cause in report.causes) == ["heap block", "request"]


def test_an_inlined_function_has_a_frame_of_its_own(trace):
    helper, caller, *_ = only_cause(trace("leak inlined;")).stack
    assert (helper.function, line_of(helper)) == ("leaky_inlined_helper", "leaky_last = malloc(size);")
    assert (caller.function, line_of(caller)) == ("leaky_plant_inlined", "leaky_inlined_helper(rule->size);")
    assert helper.offset == caller.offset


def test_a_leak_a_hundred_times_rarer_is_not_hidden_by_another_on_its_gauge(trace):
    report = trace("leak malloc; leak inlined every=100;", ops=400, settle=500)
    rates = {t.what.stack[0].function: t.what.taken / t.ops for t in report.trials[0].observation.sightings}
    assert rates == {"leaky_lose_block": 1, "leaky_inlined_helper": 0.01}


@pytest.mark.parametrize("innocent", ["ring", "inlined first=120", "deferred"])
def test_a_cache_or_a_late_free_beside_a_leak_is_no_cause(trace, innocent):
    traced = sighting(trace(f"leak malloc; leak {innocent};", ops=200))
    assert traced.what.stack[0].function == "leaky_lose_block"


def test_a_leak_is_traced_in_any_of_several_workers(trace):
    traced = sighting(trace("leak malloc;", workers=3, listen="reuseport"))
    assert (traced.what.stack[0].function, traced.what.taken) == ("leaky_lose_block", traced.ops)


def test_a_leak_is_traced_in_the_threads_of_a_pool(trace):
    stack = only_cause(trace("leak task;", main="thread_pool default threads=4;")).stack
    assert stack[0].function == "leaky_work_in_thread"
    assert [frame.object_kind for frame in stack] == ["module", "nginx"]


def test_a_leak_is_traced_in_a_timers_handler(trace):
    stack = only_cause(trace("leak malloc on=period;", "timers")).stack
    assert stack[0].function == "leaky_lose_block"
    assert "ngx_event_expire_timers" in [frame.function for frame in stack]


def test_a_leak_is_traced_between_crashes(trace):
    report = trace("leak crash every=10; leak malloc;")
    assert sorted(cause.kind for cause in report.causes) == ["crash", "leak"]
    assert report.unexplained == []


@pytest.mark.parametrize(("kind", "code"), [("malloc", "malloc(size)"), weekly("file", "open(rule->path")])
def test_a_reload_shows_only_what_leaked_and_its_new_workers_are_sound(serve, kind, code):
    server = serve(support.OK, http=f"leak_on_reload {kind};", workers=2)
    traced = sighting(proberlib.hunt(server, "reload", settle=100, check=False))
    assert (traced.process, traced.what.taken) == ("master", traced.ops)
    assert code in line_of(traced.what.stack[0])
    assert server.get("/").status == 200
    server.reload()
    server.check_log()


@pytest.mark.weekly
def test_a_cycle_that_is_larger_at_each_reload(trace):
    traced = sighting(trace(support.OK, "reload", http="leak_on_reload cycle;"))
    assert (traced.what.taken, traced.what.size / traced.ops) == (0, 64)
    assert "ngx_pnalloc(" in line_of(traced.what.stack[0])
