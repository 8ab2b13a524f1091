"""Each rule of the verdict, on observations that are made up."""

from collections import Counter
from dataclasses import replace

import pytest

from proberlib.trace.code_map import SourceFile
from proberlib.verdict.causes import Failure
from proberlib.verdict.code import ModuleCode
from proberlib.verdict.coverage import Landing, Locations
from proberlib.verdict.decide import lack_of_blocks
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Incident, Label
from proberlib.verdict.known import known_leaks
from proberlib.verdict.observations import CallSites, NotRun, Quiet, Traffic
from proberlib.verdict.secrets import Secrets
from tests.verdict.made_up import (
    IN_MODULE,
    IN_NGINX,
    block,
    clean,
    core,
    decided,
    doubted,
    halted,
    leaking,
    library,
    own,
    place,
)

POST, RELOAD = Label("post", "/", unit="request"), Label("reload", unit="reload")
REGEX = (
    library("malloc"),
    library("pcre2_compile_context_create_8"),
    core("ngx_regex_compile"),
    core("ngx_conf_parse"),
)


def of_version(*version):
    return known_leaks(lambda *least: version >= least)


def outcomes(report):
    return [report.outcome, *(part.outcome for part in report.parts)]


@pytest.mark.parametrize(
    ("observations", "expected", "status"),
    [
        ([clean()], ["clean", "clean"], 0),
        ([], ["inconclusive"], 2),
        ([clean(), doubted()], ["inconclusive", "clean", "inconclusive"], 2),
        ([doubted(), leaking()], ["leak", "inconclusive", "leak"], 1),
        ([leaking(stack=())], ["leak", "leak"], 1),
        ([leaking(), halted(Incident.HANG)], ["hang", "leak", "hang"], 1),
        ([halted(Incident.HANG), halted()], ["crash", "hang", "crash"], 1),
    ],
)
def test_a_finding_goes_before_a_doubt_and_a_crash_before_all(observations, expected, status):
    report = decided(*observations)
    assert (outcomes(report), report.verdict.exit_code()) == (expected, status)


def test_a_leak_is_accepted_by_its_owner_but_a_crash_or_a_hang_is_not():
    assert outcomes(decided(leaking(IN_NGINX), accept=["nginx"])) == ["clean", "accepted"]
    for incident in Incident.CRASH, Incident.HANG:
        report = decided(halted(incident), accept=["nginx"])
        assert (report.verdict, report.unused_patterns) == ("leak", ["nginx"])
        assert report.causes[0].is_named_only_by_owner
    assert not decided(leaking(IN_NGINX), accept=["nginx"]).causes[0].is_named_only_by_owner
    assert not decided(halted(), accept=["foo.so"]).causes[0].is_named_only_by_owner


def test_a_stack_that_ends_in_a_library_is_not_accepted_as_nginx():
    assert decided(leaking((library("malloc"), library("helper"))), accept=["nginx"]).verdict == "leak"


def test_an_accepted_crash_that_cut_the_measuring_short_leaves_no_verdict():
    cause_id = decided(halted()).causes[0].id
    for pattern in cause_id, "ngx_http_finalize_*":
        report = decided(halted(), clean(POST), accept=[pattern])
        assert (outcomes(report), report.unused_patterns) == (["inconclusive", "inconclusive", "clean"], [])
        assert report.doubts == ["get /: it was cut short"]
    # A sweep goes on after a crash.
    assert decided(replace(halted(), doubts=[]), accept=[cause_id]).verdict == "clean"


def test_what_the_tracer_sees_only_a_part_of_cannot_be_accepted():
    assert decided(leaking(gauge="lua_bytes"), accept=["*"]).verdict == "leak"


def test_an_excused_cause_comes_last_and_excuses_only_its_own_findings():
    report = decided(leaking(IN_NGINX), leaking(label=POST), accept=["nginx"])
    assert ([cause.owner for cause in report.causes], outcomes(report)) == (
        ["foo.so", "nginx"],
        ["leak", "accepted", "leak"],
    )
    first, second = leaking(), leaking(stack=(), gauge="fds")
    both = replace(first, findings=[*first.findings, *second.findings])
    assert [finding.gauge for finding in decided(both, accept=["foo.so"]).unexplained] == ["fds"]


@pytest.mark.parametrize(
    ("version", "verdict"), [((1, 21, 4), "leak"), ((1, 21, 5), "clean"), ((1, 25, 2), "clean"), ((1, 25, 3), "leak")]
)
def test_a_known_leak_passes_only_in_the_versions_that_have_it(version, verdict):
    assert decided(leaking(REGEX, RELOAD, process="master"), known=of_version(*version)).verdict == verdict


def test_a_known_leak_is_nginxs_even_if_a_module_compiled_the_regex():
    by_module = (*REGEX[:3], *IN_MODULE)
    report = decided(leaking(by_module, RELOAD, process="master"), known=of_version(1, 22, 1))
    assert outcomes(report) == ["clean", "known"]
    assert [(cause.owner, cause.known, cause.accepted) for cause in report.causes] == [
        ("nginx", "fixed in nginx 1.25.3", False)
    ]
    mixed = replace(leaking(), findings=[], sightings=[*report.causes[0].sightings, *leaking().sightings])
    assert outcomes(decided(mixed, known=of_version(1, 22, 1), accept=["foo.so"])) == ["clean", "accepted"]


def test_a_trial_with_a_known_leak_and_an_accepted_one_is_called_accepted():
    known, accepted = leaking(REGEX, RELOAD, process="master"), leaking(label=RELOAD)
    both = replace(known, sightings=[*known.sightings, *accepted.sightings])
    report = decided(both, known=of_version(1, 22, 1), accept=["foo.so"])
    assert (outcomes(report), report.trials[0].verdict) == (["clean", "accepted"], "clean")


def test_a_known_leak_is_recognized_past_a_frame_that_has_no_name():
    stripped = (library("malloc")._replace(function=None), *REGEX[1:])
    report = decided(leaking(stripped, RELOAD, process="master"), known=of_version(1, 22, 1))
    assert (outcomes(report), report.trials[0].verdict) == (["clean", "known"], "clean")


def test_what_only_looks_like_a_known_leak_is_none():
    after_a_failure = leaking(REGEX, process="master")
    failed = after_a_failure.sightings[0]._replace(failure=Failure(IN_MODULE))
    others = [
        leaking(REGEX),
        leaking((*REGEX[:2], own("allocator", 9), *REGEX[2:]), process="master"),
        leaking((library("malloc"), *REGEX[2:]), process="master"),
        leaking(REGEX[:2], process="master"),
        replace(after_a_failure, sightings=[failed]),
    ]
    assert {decided(one, known=of_version(1, 22, 1)).verdict for one in others} == {"leak"}
    crash = halted(stack=REGEX)
    in_master = replace(crash, sightings=[crash.sightings[0]._replace(process="master")])
    assert decided(in_master, known=of_version(1, 22, 1)).outcome == "crash"


def test_a_refused_guess_is_excused_only_where_other_requests_got_through():
    refused = doubted(DoubtKind.UNEXERCISED, POST, served=1)
    report = decided(clean(), refused)
    assert (report.verdict, [trial.unexercised for trial in report.trials]) == ("clean", [None, "405"])
    assert decided(clean(target="/other"), refused).verdict == "inconclusive"
    assert decided(refused, refused).verdict == "inconclusive"
    assert decided(clean(traffic=Traffic("/")), refused).verdict == "inconclusive"
    assert decided(clean(), doubted(DoubtKind.REFUSED, POST)).verdict == "inconclusive"


def test_another_doubt_stands_beside_a_refused_guess():
    refused = doubted(DoubtKind.UNEXERCISED, POST)
    unread = replace(refused, doubts=[*refused.doubts, Doubt(DoubtKind.UNREAD, "fds could not be read", "no")])
    assert decided(clean(), unread).doubts == ["post /: fds could not be read; nginx logged: no"]
    assert decided(unread).doubts == ["post /: it is unexercised"]


A, B = place("/a"), place("/bb")
SURVEYED = Locations({A: None, B: "it is internal"}, is_surveyed=True)
DERIVED = replace(SURVEYED, is_derived=True)


def answering(status, is_exercised):
    return clean(traffic=Traffic("/", Counter({status: 9}), 9, [Landing(A, Counter({status: 9}), is_exercised)]))


def test_a_location_that_refuses_a_derived_request_is_listed_and_no_doubt():
    refused = doubted(
        DoubtKind.UNEXERCISED,
        target="/bb",
        traffic=Traffic("/bb", landings=[Landing(B, Counter({403: 1, -1: 1}), False)]),
    )
    report = decided(clean(landings=[A]), refused, locations=DERIVED)
    assert (report.verdict, [reach.reason for reach in report.coverage]) == (
        "clean",
        [None, "it answered 444, 403; it is internal"],
    )
    assert decided(clean(landings=[A]), refused, locations=SURVEYED).verdict == "inconclusive"
    assert outcomes(decided(refused, locations=DERIVED)) == ["inconclusive", "inconclusive"]


def test_nothing_is_clean_in_no_location():
    for locations in SURVEYED, Locations({A: None}, is_derived=True):
        report = decided(clean(), locations=locations)
        assert (report.verdict, report.doubts[0][:25]) == ("inconclusive", "no location was exercised")
        assert report.coverage[0].reason == "none of the chosen operations applies to it"
    assert decided(clean(RELOAD), locations=replace(SURVEYED, is_sought=False)).verdict == "clean"
    assert decided(clean(), locations=Locations({A: None})).verdict == "clean"


@pytest.mark.parametrize(
    ("status", "verdict"), [(299, "clean"), (300, "inconclusive"), (399, "inconclusive"), (404, "clean")]
)
def test_redirects_alone_do_not_vouch_for_a_real_conf(status, verdict):
    real = replace(DERIVED, needs_more_than_redirects=True)
    assert decided(answering(status, True), locations=real).verdict == verdict
    assert decided(answering(status, True), answering(200, True), locations=real).verdict == "clean"
    assert decided(answering(status, True), locations=DERIVED).verdict == "clean"


def test_a_sweep_that_was_asked_for_needs_a_call_site():
    def verdict(*observations):
        return decided(*observations, policy={"needs_call_sites": True}).verdict

    assert verdict(clean()) == verdict(clean(sites=CallSites())) == "inconclusive"
    assert verdict(clean(), clean(sites=CallSites(frozenset("a")))) == "clean"


def test_a_partial_run_is_never_clean_but_keeps_its_findings():
    assert decided(clean(), is_partial=True).doubts == ["the run was interrupted, so this report is partial"]
    assert decided(leaking(), is_partial=True).verdict == "leak"


def suite(judged, *obstacles, **keywords):
    blocks = [block(clean()) for _ in range(judged)] + [block(obstacle=kind) for kind in obstacles]
    return decided(blocks=blocks, **keywords)


@pytest.mark.parametrize("kind", [DoubtKind.UNSUPPORTED, DoubtKind.REJECTED])
def test_four_fifths_of_a_suite_must_be_judged(kind):
    assert suite(8, kind, kind).verdict == "clean"
    assert suite(7, kind, kind).doubts[0].startswith("only 7 of the 9 blocks")
    assert suite(79, *[kind] * 21).verdict == "inconclusive"
    assert suite(2, *[kind] * 39, policy={"min_blocks": 4}).verdict == "clean"
    assert suite(0, kind, policy={"min_blocks": 0}).doubts == ["no block reached a verdict"]
    assert lack_of_blocks(1, 1, 100) is None


def test_a_share_of_blocks_that_is_just_too_small_is_not_rounded_up():
    assert suite(799, *[DoubtKind.REJECTED] * 201).verdict == "inconclusive"


def test_a_block_whose_only_request_was_a_refused_guess_has_no_verdict():
    assert outcomes(decided(blocks=[block(doubted(DoubtKind.UNEXERCISED))])) == ["inconclusive", "inconclusive"]


def test_blocks_that_the_suite_skips_do_not_count():
    assert outcomes(suite(1, DoubtKind.SKIPPED, DoubtKind.SKIPPED)) == ["clean", "clean", "skipped", "skipped"]
    assert outcomes(suite(0, DoubtKind.SKIPPED)) == ["inconclusive", "skipped"]
    assert outcomes(suite(0, DoubtKind.UNSUPPORTED, DoubtKind.REJECTED)) == ["inconclusive", "skipped", "inconclusive"]


@pytest.mark.parametrize("kind", [DoubtKind.CUT_SHORT, DoubtKind.LIMIT, DoubtKind.BROKEN, DoubtKind.INTERRUPTED])
def test_one_block_that_could_have_hidden_a_leak_spoils_the_suite(kind):
    assert suite(99, kind, policy={"min_blocks": 0}).doubts == [f"t/a.t:1: it is {kind.name.lower()}"]
    spoilt = block(doubted(DoubtKind.REFUSED, Label("request")), doubted(kind, Label("upstream", way="stall")))
    report = decided(blocks=[*[block(clean())] * 9, spoilt])
    assert (report.verdict, report.blocks[-1].reason) == ("inconclusive", f"upstream stall: it is {kind.name.lower()}")


def test_a_block_is_as_bad_as_its_worst_trial():
    blocks = [
        block(clean(), doubted(label=Label("request"))),
        block(doubted(), leaking()),
        block(leaking(IN_NGINX)),
        block(leaking(stack=())),
        block(clean(), doubted(DoubtKind.UNEXERCISED, POST)),
        block(),
    ]
    report = decided(blocks=blocks, accept=["nginx"])
    assert outcomes(report) == ["leak", "inconclusive", "leak", "accepted", "leak", "clean", "inconclusive"]
    assert [one.reason for one in report.blocks] == ["it is refused", *[None] * 4, "no operation applied to it"]
    assert [len(one.causes) for one in report.blocks] == [0, 1, 1, 0, 0, 0]
    assert len(report.trials) == 8


@pytest.mark.parametrize(("secrets", "shown"), [(Secrets(), "/?token=..."), (None, "/?token=hunter2")])
def test_the_values_of_a_query_are_hidden_unless_the_user_asks_to_see_them(secrets, shown):
    path = "/?token=hunter2"
    report = decided(clean(Label("get", path)), not_run=[NotRun("post", path)], policy={"secrets": secrets})
    assert (report.trials[0].name, report.not_run[0].path) == (f"get {shown}", shown)


def test_what_is_not_run_is_listed_once():
    timers = NotRun("timers", None, "none is pending")
    blocks = [replace(block(clean()), not_run=[timers])] * 2
    assert decided(blocks=blocks, not_run=[NotRun("hold")]).not_run == [NotRun("hold"), timers]


def test_the_claim_is_the_weakest_of_the_trials_that_tested_something():
    def claims(*observations, **run):
        return [(claim.unit, claim.one_in) for claim in decided(*observations, **run).claims]

    refused = replace(clean(POST, 2), doubts=doubted(DoubtKind.UNEXERCISED).doubts)
    assert claims(clean(), clean(POST, 50), clean(), clean(RELOAD, 1), refused) == [("request", 50), ("reload", 1)]
    assert claims(clean(), doubted()) == claims(clean(), leaking()) == []
    slow = clean(quiet=Quiet(5, clean(one_in=1).quiet.claims, is_shortened=True))
    blocks = [block(clean()), block(clean(), slow), block(clean(one_in=7), leaking())]
    assert claims(blocks=blocks) == [("request", 333)]


def test_a_conf_with_a_missing_part_cannot_be_clean():
    report = decided(clean(), gaps=["site.conf"])
    assert (report.verdict, "ran without site.conf" in report.shortfalls[0]) == ("inconclusive", True)


def test_requests_must_have_run_the_users_module_unless_none_were_meant_to():
    idle = [ModuleCode("a.so", True)]
    reloads = clean(RELOAD, traffic=Traffic())
    assert decided(clean(), reloads, code=idle).verdict == "inconclusive"
    assert decided(reloads, code=idle).verdict == "clean"
    assert decided(clean(), code=idle, locations=Locations(is_sought=False)).verdict == "clean"


@pytest.mark.parametrize(("least", "verdict"), [(50, "clean"), (51, "inconclusive")])
def test_too_little_coverage_leaves_no_verdict(least, verdict):
    half = ModuleCode("a.so", True, lines={SourceFile("a.c", "/a.c"): {1: True, 2: False}}, has_served=True)
    assert decided(clean(), code=[half], policy={"min_coverage": least}).verdict == verdict


def test_a_cpp_function_is_accepted_by_its_name_in_the_file_but_a_line_of_lua_has_no_such_name():
    def is_accepted(frame, pattern):
        return bool(decided(leaking((frame,)), accept=[pattern]).causes[0].accepted_by)

    assert is_accepted(own("Cache::put", 88)._replace(lasting_name="put"), "put")
    assert not is_accepted(own(None, 88)._replace(lasting_name="put"), "put")
    assert not is_accepted(own("put", 88), "")
