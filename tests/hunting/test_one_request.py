"""Stuck requests, broken replies and growth within one request. Each has a twin that only looks like it."""

import pytest

from proberlib.trace.stack import Halt
from proberlib.verdict.causes import Excuses, Sighting, group
from tests import support
from tests.hunting.cases import MODULE
from tests.hunting.test_variety import PASS, shapes_in
from tests.support import weekly

WAITING = ("--path", "/?wait")


def causes_of(done):
    return [(cause["kind"], cause["owner"]) for cause in done.report["causes"]]


@pytest.mark.parametrize(
    ("location", "flags", "words"),
    [
        ("leaky_wait forgotten;", ("--op", "get", *WAITING), "it gets no reply, and it has no timer"),
        weekly("leaky_wait forgotten;", ("--op", "hold", *WAITING), "it gets no reply, and it has no timer"),
        weekly("leaky_wait forgotten;", ("--shape", "plain,query"), "it gets no reply, and it has no timer"),
        weekly("leaky_wait heedless_poll;", ("--op", "get", *WAITING), "still open after its client has left"),
        weekly("leaky_filter stalled;", ("--shape", "plain,reply-megabytes"), "its reply stops halfway"),
    ],
)
def test_a_request_that_nothing_can_end_is_stuck(hunt_leak, location, flags, words):
    done = hunt_leak(location, *flags)
    assert (done.returncode, done.report["verdict"], causes_of(done)) == (1, "leak", [("stuck", MODULE)]), done.stdout
    assert words in done.stdout and "PROBER_PROBE_TIMEOUT" not in done.stdout
    assert done.stdout.endswith("verdict: stuck request\n")


@pytest.mark.weekly
@pytest.mark.parametrize("how", ["poll", "slow"])
def test_a_long_poll_is_healthy(hunt_leak, how):
    location = f"leaky_wait {how};"
    assert hunt_leak(location, "--op", "hold", "--ops", "100", *WAITING).returncode == 0
    assert hunt_leak(location, "--shape", "plain,query").returncode == 0


@pytest.mark.weekly
def test_a_shape_that_must_wait_is_named_as_left_out(hunt_leak):
    done = hunt_leak("leaky_wait poll;", "--shape", "plain,query")
    assert [skipped["shapes"] for skipped in done.report["not_run"]] == [["query"]]
    assert "Shapes left out: query: clients are kept waiting there" in done.stdout


@pytest.mark.weekly
def test_a_poll_that_outlives_its_client_is_found_by_the_shape_that_waits(hunt_leak):
    done = hunt_leak("leaky_wait heedless_poll;", "--shape", "plain,query")
    assert (done.returncode, causes_of(done), shapes_in(done.report)) == (1, [("stuck", MODULE)], {"query"})


@pytest.mark.parametrize(
    ("bug", "shape", "words"),
    [
        ("short", "reply-megabytes", "shorter than its Content-Length, by 1"),
        weekly("long", "reply-megabytes", "more bytes follow the end of the reply"),
        weekly("endless", "reply-megabytes", "ends before its last chunk"),
        weekly("mislabelled", "reply-json", "does not decode as gzip"),
        weekly("silent", "head", "the client gets no reply"),
    ],
)
def test_a_reply_that_a_filter_spoils_is_broken(hunt_leak, bug, shape, words):
    done = hunt_leak(f"leaky_filter {bug};", "--shape", f"plain,{shape}")
    assert (done.returncode, causes_of(done), shapes_in(done.report)) == (1, [("reply", MODULE)], {shape}), done.stdout
    assert f"broken reply in {MODULE}: " in done.stdout and words in done.stdout


@pytest.mark.parametrize(
    ("location", "shapes"),
    [
        (PASS, "reply-cut,reply-cut-chunked,reply-stalls"),
        weekly("if ($request_method = HEAD) { return 444; }", "head"),
        weekly("if ($request_method = HEAD) { return 499; }", "head"),
        weekly("if ($request_method = HEAD) { return 408; }", "head"),
        weekly("add_header Content-Encoding gzip;", "reply-json"),
        weekly(f'set $a {"x" * 1000}; return 200 "{"$a" * 100}";', "subrequest-in-memory"),
        weekly("limit_rate 50k;", "reply-incompressible"),
    ],
)
def test_a_reply_that_the_upstream_or_the_conf_spoils_or_delays_is_not(hunt, location, shapes):
    done = hunt("--location", location, "--shape", f"plain,{shapes}")
    assert (done.returncode, done.gauges) == (0, []), done.stdout


@pytest.mark.weekly
@pytest.mark.parametrize("limit", ["keepalive_timeout 0;", "http2_max_concurrent_streams 1;"])
def test_a_stream_that_the_server_may_refuse_is_no_broken_reply(hunt, tmp_path, limit):
    (tmp_path / "a.conf").write_text(support.conf(listen="http2", http=limit))
    done = hunt("a.conf", "--op", "http2,variety", "--ops", "100")
    assert done.gauges == [], done.stdout


def test_a_444_in_another_server_excuses_nothing(hunt, tmp_path):
    own = "server { listen 80; server_name a.test; location / { add_header A 444; leak none; leaky_filter BUG; } }"
    conf = f"events {{}} http {{ server {{ listen 80 default_server; return 444; }} {own} }}"
    for bug, gauges in ("silent", {"broken_replies"}), ("none", set()):
        (tmp_path / "a.conf").write_text(conf.replace("BUG", bug))
        done = hunt(
            "a.conf",
            "--load",
            support.LEAKY,
            "--shape",
            "plain,head,http-1.0-no-host,no-host",
            "--no-trace",
            "--ops",
            "40",
        )
        assert set(done.gauges) == gauges, done.stdout


def test_two_symptoms_with_no_stack_are_two_causes():
    def cause_id(detail):
        return group([Sighting(Halt("reply", (), detail=detail), 1, "worker", [])], Excuses())[0].id

    assert cause_id("it is short, by 1") == cause_id("it is short, by 20") != cause_id("there is none")


@pytest.mark.parametrize("what", ["reply", weekly("upload")])
def test_growth_within_one_request_is_traced_to_its_line(hunt_leak, what):
    done = hunt_leak(f"leaky_filter hoards_{what}; {PASS}", "--shape", "long-reply,long-upload")
    assert (done.returncode, done.gauges, shapes_in(done.report)) == (1, ["growth_in_request"], {f"long-{what}"})
    assert done.report["causes"][0]["stack"][0]["function"] == "leaky_hoard", done.stdout


@pytest.mark.weekly
def test_a_body_that_fills_a_buffer_of_fixed_size_is_no_growth(hunt):
    done = hunt("--location", f"client_body_buffer_size 2m; {PASS}", "--shape", "long-reply,long-upload")
    assert (done.returncode, done.gauges) == (0, []), done.stdout


@pytest.mark.weekly
@support.needs_the_distributions_nginx("the bugs that it has in Debian 12")
class TestBugsOfStockNginx:
    def test_a_malformed_stream_that_error_page_drops_never_ends(self, hunt, tmp_path):
        server = "error_page 400 = /drop; location = /drop { return 444; }"
        (tmp_path / "a.conf").write_text(support.conf(listen="http2", server=server))
        done = hunt("a.conf", "--op", "variety")
        assert (done.returncode, set(causes_of(done))) == (1, {("stuck", "nginx")}), done.stdout

    def test_sub_filter_grows_within_a_long_unbuffered_reply(self, hunt):
        filters = "sub_filter_types *; sub_filter_once off; sub_filter old new;"
        done = hunt("--location", f"{PASS} proxy_http_version 1.1; proxy_buffering off; {filters}", "--op", "variety")
        assert (done.returncode, done.gauges, causes_of(done)) == (1, ["growth_in_request"], [("leak", "nginx")])
