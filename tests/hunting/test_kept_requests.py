"""A request that never ends is put down to the line that kept it."""

import pytest

from proberlib.trace.references import CountChange, never_undone
from tests import modules
from tests.hunting.test_variety import PASS
from tests.modules.marks import blamed_marks
from tests.support import weekly

MODULE = "ngx_http_keeper_module.so"


@pytest.fixture
def hunt_keeper(hunt):
    def hunt_keeper(location, *arguments, level="-O2"):
        # The second module is a filter that every reply passes, and is never to blame.
        loads = "--load", modules.compiled("keeper", level), "--load", "ngx_http_echo_module.so"
        location = f"keeper {location} location /elsewhere {{ return 200; }}"
        return hunt(*loads, "--location", location, "--path", "/", *(arguments or ("--op", "get", "--settle", "20")))

    return hunt_keeper


def owners(done):
    return [(cause["kind"], cause["owner"]) for cause in done.report["causes"]]


@pytest.mark.parametrize(
    ("location", "level", "mark"),
    [
        weekly("later forgets_later;", "-O0", "LATER"),
        ("body later forgets_later;", "-O2", "LATER"),
        weekly("body healthy_subrequest;", "-O2", "BODY"),
        weekly("body redirect;", "-O2", "REDIRECT"),
        weekly("subrequest;", "-O2", "SUBREQUEST"),
        (f"in_access; {PASS}", "-O2", "IN ACCESS"),
        weekly("in_access later with_file;", "-O2", "IN ACCESS"),
        weekly(f"filter_counts; {PASS}", "-O2", "FILTER COUNTS"),
        weekly("in_access; echo_sleep 0.001; echo_location /elsewhere;", "-O2", "IN ACCESS"),
        weekly("filter_blocks;", "-O2", "FILTER BLOCKS"),
    ],
)
def test_the_increment_that_was_never_undone_is_named(hunt_keeper, location, level, mark):
    done = hunt_keeper(location, level=level)
    assert (owners(done), blamed_marks(done.report, "keeper")) == ([("leak", MODULE)], [mark]), done.stdout


@pytest.mark.weekly
def test_an_increment_that_has_no_breakpoint_is_put_down_to_its_handler(hunt_keeper):
    done = hunt_keeper(f"through_pointer; {PASS}")
    assert [cause["stack"][0]["function"] for cause in done.report["causes"]] == ["keeper_access"], done.stdout


@pytest.mark.weekly
@pytest.mark.parametrize("bug", ["filter_swallows", "filter_buffers", "filter_marks_connection"])
def test_a_filter_that_holds_the_reply_back_is_blamed_and_not_the_handler_that_waits_for_it(hunt_keeper, bug):
    done = hunt_keeper(f"{bug} later;", "--op", "keepalive")
    assert owners(done) == [("stuck", MODULE)], done.stdout
    assert done.report["causes"][0]["stack"][0]["function"] == "keeper_filter"


@pytest.mark.weekly
def test_a_filter_that_drops_the_reply_is_blamed_and_not_the_header_filter_before_it(hunt_keeper):
    done = hunt_keeper("filter_drops; return 200 a;", "--op", "get", level="-O0")
    assert owners(done) == [("reply", MODULE)], done.stdout
    assert done.report["causes"][0]["stack"][0]["function"] == "keeper_filter"


@pytest.mark.weekly
def test_a_crash_in_the_next_filter_is_no_proof_against_the_one_that_called_it(hunt_keeper):
    done = hunt_keeper("filter_passes_garbage; return 200 a;", "--op", "get", level="-O0")
    assert owners(done) == [("crash", "unknown")], done.stdout


@pytest.mark.weekly
def test_a_stream_of_http2_leads_to_the_increment_too(hunt_keeper):
    done = hunt_keeper("in_access later;", "--shape", "http2", "--settle", "20")
    assert blamed_marks(done.report, "keeper") == ["IN ACCESS"], done.stdout


@pytest.mark.weekly
def test_references_that_are_all_given_back_are_clean(hunt_keeper):
    done = hunt_keeper("body later healthy_subrequest;", "--op", "get", "--ops", "50")
    assert done.returncode == 0, done.stdout


@pytest.mark.weekly
def test_the_failures_that_keep_one_reference_are_one_cause(hunt_keeper):
    done = hunt_keeper("later fragile;", "--op", "faults", "--fail-in", "keeper_put_off")
    assert blamed_marks(done.report, "keeper") == ["LATER"], done.stdout
    assert "after any of these 2 failures:" in done.stdout and ": 1 request (" in done.stdout


def left(*changes):
    return [change.places for change in never_undone(changes)]


def up(name, module="a", **facts):
    return CountChange(1, module, name, **{"is_in_content_phase": True, **facts})


def down(module=None, **facts):
    return CountChange(-1, module, is_in_content_phase=True, **facts)


@pytest.mark.parametrize("ender", [None, "a"])
def test_the_reference_of_an_earlier_phase_outlasts_that_of_the_content_handler(ender):
    assert left(up("access", is_in_content_phase=False), up("content"), down(), down(ender)) == ["access"]


def test_a_module_gives_back_its_own_reference():
    assert left(up("first"), up("second", "b"), down(), down("b")) == ["first"]


def test_an_increment_beside_that_for_the_body_is_surplus_unless_the_request_ran_on_it():
    own, body = up("own"), up("body", is_in_nginx=True)
    assert left(own, body, down("a"), down()) == ["own"]
    assert left(own, down(), body, down("a")) == ["body"]


def test_the_end_of_a_subrequest_undoes_no_reference_of_its_parent():
    child = up("child", is_in_nginx=True, is_for_subrequest=True)
    assert left(up("parent"), child, down(is_for_subrequest=True), down()) == ["parent"]


def test_a_subrequest_that_a_module_made_by_hand_undoes_that_modules_increment():
    assert left(up("stray"), up("by hand", "b"), down(is_for_subrequest=True), down()) == ["stray"]


def test_nginx_may_drop_all_references_at_once():
    assert left(up("own"), CountChange(-3, None)) == []
