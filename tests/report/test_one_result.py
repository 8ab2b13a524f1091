"""Whatever was observed, every output shows the one result of `decide`."""

import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberlib.errors import CheckFailed
from proberlib.report import cases, hunt_html, hunt_json, hunt_sarif, hunt_text
from proberlib.verdict.coverage import Locations
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Incident, Label
from proberlib.verdict.known import known_leaks
from proberlib.verdict.observations import NotRun, Watched
from tests import support
from tests.verdict.made_up import IN_MODULE, IN_NGINX, block, clean, decided, doubted, halted, leaking, place
from tests.verdict.test_decide import REGEX

PLACES = [place("/a"), place("/bb")]
UNSURVEYED = Locations(dict.fromkeys(PLACES))
labels = st.sampled_from([Label("get", "/", unit="request"), Label("request", "a # SKIP\n<b>"), Label("reload")])
stacks, kinds = st.sampled_from([IN_MODULE, IN_NGINX, REGEX]), st.sampled_from(DoubtKind)
cleans = st.builds(clean, labels, landings=st.lists(st.sampled_from(PLACES), max_size=1))
leaks = st.builds(
    leaking,
    stacks | st.just(()),
    labels,
    process=st.sampled_from(["worker", "master"]),
    doubts=st.lists(st.builds(Doubt, kinds, st.just("it is doubted")), max_size=1),
)
halts = st.builds(
    halted,
    st.sampled_from([Incident.CRASH, Incident.HANG, Incident.STUCK_REQUEST, Incident.BROKEN_REPLY]),
    stacks,
    labels,
)
# Most are clean, or nearly every run would be red.
observations = st.one_of(
    cleans, cleans.map(replace), cleans.map(replace), st.builds(doubted, kinds, labels), leaks, halts
)
blocks = st.builds(lambda trials: block(*trials), st.lists(observations, max_size=2)) | st.builds(block, obstacle=kinds)
locations = st.builds(Locations, st.just(dict.fromkeys(PLACES)), st.booleans(), st.booleans(), st.booleans())
common = {
    "accept": st.lists(st.sampled_from(["nginx", "foo.so", "*", "lookup"]), max_size=2),
    "known": st.sampled_from([(), known_leaks(lambda *least: least < (1, 23))]),
    "is_partial": st.sampled_from([False] * 7 + [True]),
}
hunts = st.builds(
    lambda trials, **more: decided(*trials, **more),
    st.lists(observations, max_size=3),
    locations=st.just(UNSURVEYED) | locations,
    not_run=st.lists(st.just(NotRun("timers", "/", "none is pending")), max_size=1),
    policy=st.fixed_dictionaries({"needs_call_sites": st.sampled_from([False] * 7 + [True])}),
    **common,
)
suites = st.builds(
    decided,
    locations=st.just(UNSURVEYED),
    blocks=st.lists(blocks, max_size=5),
    policy=st.fixed_dictionaries({"min_blocks": st.sampled_from([0, 50, 80])}),
    **common,
)
watches = st.builds(
    decided,
    observations,
    locations=st.just(UNSURVEYED),
    watched=st.just(Watched(7, 0, [], None)),
    command=st.just("watch"),
)


@pytest.mark.parametrize(
    ("one", "state", "message"),
    [
        (block(clean()), "passed", ""),
        (block(obstacle=DoubtKind.UNSUPPORTED), "skipped", "skipped: it is unsupported"),
        (block(obstacle=DoubtKind.REJECTED), "skipped", "inconclusive: it is rejected"),
        (block(obstacle=DoubtKind.LIMIT), "error", "it is limit"),
    ],
)
def test_a_block_with_no_verdict_errs_only_if_it_spoils_the_run(one, state, message):
    case = cases.case_of(decided(blocks=[one]).blocks[0])
    assert (case.state, case.message) == (state, message)


def test_a_failed_case_ends_with_the_command_that_repeats_it_if_there_is_one():
    trial, in_suite = cases.cases(decided(leaking(), blocks=[block(leaking())]))
    assert (trial.state, in_suite.state) == ("failure", "failure")
    assert in_suite.output == f"{trial.output}\nrerun: hunt t/a.t:1"


def test_an_operation_that_was_not_run_is_a_skipped_case_only_if_it_has_a_reason():
    report = decided(clean(), not_run=[NotRun("hold"), NotRun("timers", "/", "none is pending")])
    assert [(case.name, case.state) for case in cases.cases(report)] == [("get /", "passed"), ("timers /", "skipped")]


@pytest.mark.parametrize(("is_surveyed", "skipped"), [(True, ["location /bb of example.org"]), (False, [])])
def test_a_surveyed_location_that_was_not_reached_is_a_skipped_case(is_surveyed, skipped):
    report = decided(clean(landings=PLACES[:1]), locations=replace(UNSURVEYED, is_surveyed=is_surveyed))
    assert [case.name for case in cases.cases(report) if case.state == "skipped"] == skipped


def by_failures(failed, erred):
    if failed:
        return "leak"
    return "inconclusive" if erred else "clean"


def shown(report):
    """The verdict that a reader takes from each output."""
    as_verdict = {"crash": "leak", "hang": "leak", "stuck": "leak", "broken": "leak"}
    text = hunt_text.render(report)
    word = re.match(r"verdict: (\w+)", text.splitlines()[-1])[1]
    title = re.search(r"<title>proberlib \w+: (\w+)", hunt_html.render(report))[1]
    junit = ElementTree.fromstring(cases.as_junit(report))[0]
    (sarif,) = json.loads(hunt_sarif.render(report, "nginx.conf"))["runs"]
    open_results = [result for result in sarif["results"] if not result.get("suppressions")]
    return {
        "exit status": ["clean", "leak", "inconclusive"][report.verdict.exit_code()],
        "text": as_verdict.get(word, word),
        "html": as_verdict.get(title, title),
        "json": json.loads(hunt_json.render(report))["verdict"],
        "junit": by_failures(int(junit.get("failures")), int(junit.get("errors"))),
        "sarif": by_failures(open_results, not sarif["invocations"][0]["executionSuccessful"]),
    }


def fails_in_python(report):
    try:
        report.check()
    except CheckFailed:
        return True
    return False


def assert_one_verdict(report):
    verdicts = shown(report)
    assert verdicts == dict.fromkeys(verdicts, report.verdict)

    plan, *lines = [line for line in cases.as_tap(report, hunt_text.render(report)).splitlines() if line[0] != "#"]
    assert plan == f"1..{len(lines)}"
    is_green = report.verdict == "clean"
    assert all(line.startswith("ok ") for line in lines) == is_green
    assert fails_in_python(report) != is_green
    assert report.doubts or report.verdict != "inconclusive"
    assert not (is_green and re.search(r"clean in 0 of", hunt_text.render(report)))


@pytest.mark.parametrize("examples", [60, support.weekly(300)])
def test_every_output_shows_the_same_verdict(examples):
    seeded = settings(derandomize=True, max_examples=examples, deadline=None, database=None)
    seeded(given(hunts | suites | watches)(assert_one_verdict))()


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(hunts | suites)
def test_the_json_ties_each_finding_to_its_cause_and_each_trial_to_its_block(report):
    document = json.loads(hunt_json.render(report))
    explained = {number for cause in document["causes"] for number in cause["findings"]}
    assert len(document["findings"]) - len(explained) == len(report.unexplained)
    assert [entry["verdict"] for entry in document["operations"]] == [trial.verdict for trial in report.trials]
    in_blocks = [number for entry in document.get("blocks", ()) for number in entry["operations"]]
    assert in_blocks == list(range(len(report.run.observations), len(report.trials)))
