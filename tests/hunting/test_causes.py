"""What a real hunt counts as one cause."""

import pytest

from proberlib.hunting.measure.judge import Conviction
from proberlib.hunting.measure.sampler import Sample
from proberlib.hunting.measure.suspects import convict
from proberlib.verdict.findings import Key, Label
from tests.support import weekly


@pytest.mark.weekly
def test_a_familiar_bug_is_not_hunted_at_length_again_and_a_new_one_beside_it_is(hunt_leak):
    done = hunt_leak("leak malloc; leak large on=post every=20;", "--op", "get,post,keepalive", "--settle", "1000")
    assert [trial["ops"] > 1000 for trial in done.report["operations"]] == [True, True, False]
    findings = done.report["findings"]
    assert [{findings[index]["operation"] for index in cause["findings"]} for cause in done.report["causes"]] == [
        {"get", "post", "keepalive"},
        {"post"},
    ]


@pytest.mark.weekly
def test_a_cache_beside_a_familiar_bug_is_not_convicted_with_it(hunt_leak):
    done = hunt_leak(
        "leak malloc; leak malloc on=post first=400 size=500; leak large on=post first=400;", "--op", "get,post"
    )
    assert len(done.report["causes"]) == 1, done.stdout


@pytest.mark.weekly
def test_a_leaked_request_is_one_cause(hunt_leak):
    done = hunt_leak("leak request;", "--op", "get")
    (cause,) = done.report["causes"]
    assert len(cause["findings"]) == len(done.report["findings"]) > 1
    assert "leaky_leak_handler" in done.stdout


@pytest.mark.parametrize("flags", [[], weekly(["--no-trace"])])
@pytest.mark.parametrize("kind", ["crash", weekly("hang")])
def test_a_crash_or_a_hang_is_called_one(hunt_leak, tmp_path, kind, flags):
    env = {"PROBER_PROBE_TIMEOUT": "1"} if kind == "hang" else {}
    done = hunt_leak(f"leak {kind};", "--op", "get", "--html", "r.html", *flags, env=env)
    assert (done.returncode, done.report["verdict"]) == (1, "leak")
    assert done.stdout.endswith(f"verdict: {kind}\n")
    assert f"<title>proberlib hunt: {kind}" in (tmp_path / "r.html").read_text()
    assert [cause["kind"] for cause in done.report["causes"]] == ([] if flags else [kind])


def test_what_a_new_worker_inherits_is_no_finding_of_its_own(serve):
    keys = [Key("master", "heap_chunks"), Key("worker", "heap_chunks"), Key("worker", "heap_bytes")]
    snapshot = serve().snapshot()
    first, last = (Sample(ops, snapshot, dict.fromkeys(keys, (ops,))) for ops in (1, 11))
    findings = convict(Label("reload"), Conviction(frozenset(keys), first, last), reloads=True, thorough=True)
    assert [(finding.process, finding.gauge) for finding in findings] == [("master", "heap_chunks")]
