"""What GitHub's code scanning needs of a SARIF file, to mark a line and to track it from one commit to the next."""

import json
from dataclasses import replace

import pytest

from proberlib.report import hunt_sarif
from proberlib.report.sarif_lines import AlertLine
from proberlib.trace.stack import Frame, Halt
from proberlib.verdict.causes import Failure
from proberlib.verdict.findings import Incident, Kind, Label
from tests.verdict.made_up import GET, block, core, decided, doubted, halted, leaking, place

SOURCE = "".join(f"    step_{number}(r);\r\n" for number in range(1, 60))


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    top = tmp_path / "my module"
    for folder in (".git", "src", "t"):
        (top / folder).mkdir(parents=True)
    (top / "src" / "foo.c").write_text(SOURCE)
    (top / "nginx.conf").write_text("http {\n" * 9)
    (top / "t" / "a.t").write_text("=== TEST\n" * 9)
    (top / "config").write_text("ngx_module_name=foo\n")
    monkeypatch.chdir(top)
    return top


def own(line, function="handler", source="/build/foo-1.0/src/foo.c"):
    return Frame("foo.so", line, function, "../src/foo.c", line, str(source), "module", line)


def run_of(*observations, fallback="nginx.conf", **more):
    (run,) = json.loads(hunt_sarif.render(decided(*observations, **more), fallback))["runs"]
    return run


def result_of(*observations, **more):
    (result,) = run_of(*observations, **more)["results"]
    return result


def at(location):
    physical = location["physicalLocation"]
    return physical["artifactLocation"]["uri"], physical["region"]["startLine"]


def fingerprint(result):
    return result["partialFingerprints"]["primaryLocationLineHash"]


def test_every_kind_has_a_rule_with_all_that_is_required():
    rules = run_of()["tool"]["driver"]["rules"]
    assert [rule["id"] for rule in rules] == list(Kind)
    for rule in rules:
        assert all(0 < len(rule[key]["text"]) <= 1024 for key in ("shortDescription", "fullDescription", "help"))


def test_the_line_is_marked_from_its_first_character_to_its_last():
    result = result_of(leaking((own(2),)))
    assert (result["ruleId"], result["level"], result["suppressions"]) == ("leak", "error", [])
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "src/foo.c"},
        "region": {"startLine": 2, "startColumn": 5, "endLine": 2, "endColumn": 15},
    }
    excused = result_of(leaking((own(2),)), accept=["foo.so"])
    assert (excused["level"], len(excused["suppressions"])) == ("note", 1)


@pytest.mark.parametrize("cwd", ["my module", "my module/t", ".", "elsewhere"])
def test_the_path_is_from_the_top_of_the_repository_wherever_the_hunt_ran(repository, monkeypatch, cwd):
    (repository.parent / "elsewhere").mkdir()
    (repository.parent / "link").symlink_to(repository)
    monkeypatch.chdir(repository.parent / cwd)
    result = result_of(leaking((own(2, source=repository.parent / "link/src/foo.c"),)))
    assert at(result["locations"][0]) == ("src/foo.c", 2)


def test_a_line_outside_the_repository_leads_on_to_its_caller():
    header = Frame("foo.so", 7, "memcpy", "/usr/include/string.h", 29, "/usr/include/string.h", "module")
    assert at(result_of(leaking((header, own(7))))["locations"][0]) == ("src/foo.c", 7)


def test_without_a_line_the_location_the_block_or_the_input_is_marked():
    of_a_flag = Frame("Lua", 0, None, "--location", 3, None, "script")
    in_location = leaking((), GET._replace(locations=[place("/abc")]))
    in_block = block(leaking((core("ngx_alloc"),), Label("request", "t/a.t:5")), line=5)
    assert at(result_of(in_location)["locations"][0]) == ("nginx.conf", 4)
    assert at(result_of(blocks=[in_block])["locations"][0]) == ("t/a.t", 5)
    assert at(result_of(leaking((of_a_flag,)), fallback="a b.conf")["locations"][0]) == ("a%20b.conf", 1)
    assert at(result_of(leaking(()), fallback=".")["locations"][0]) == ("config", 1)


def test_an_alert_is_tracked_when_its_line_moves(repository):
    before = result_of(leaking((own(2),)))
    (repository / "src" / "foo.c").write_text(f"int added;\n{SOURCE}")
    assert fingerprint(result_of(leaking((own(3),)))) == fingerprint(before)
    assert fingerprint(result_of(leaking((own(2),)))) != fingerprint(before)


def test_results_on_one_line_are_separate_alerts():
    by_two_callers = [leaking((own(2, "helper"), own(line))) for line in (20, 30)]
    without_stacks = [leaking((), gauge=gauge) for gauge in ("fds", "timers")]
    assert len({fingerprint(result) for result in run_of(*by_two_callers, *without_stacks)["results"]}) == 4


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("", 1, "c129715d7a2bc9a3:1"),
        (" a\r\nb\r  \t\tc\n d", 1, "271789c17abda88f:1"),
        ("Lorem ipsum dolor sit amet.\n" * 10, 6, "a7f2ff13bc495cf2:6"),
    ],
)
def test_the_fingerprint_is_the_one_that_githubs_action_computes(repository, text, line, expected):
    (repository / "a").write_bytes(text.encode())
    assert AlertLine(repository / "a", line).fingerprint() == expected


def test_a_misuse_of_memory_links_to_where_it_was_allocated_and_freed():
    seen = halted(Incident.MEMORY_ERROR)
    halt = Halt("memory", (own(30, "late"), own(40)), detail="read {0} [x]", allocated=(own(10),), freed=(own(20),))
    result = result_of(replace(seen, sightings=[seen.sightings[0]._replace(what=halt)]))
    assert (result["ruleId"], at(result["locations"][0])) == ("memory", ("src/foo.c", 30))
    assert [(one["id"], at(one)[1]) for one in result["relatedLocations"]] == [(1, 10), (2, 20)]
    text = result["message"]["text"]
    assert text.startswith(r"memory error in foo.so: read {{0}} \[x\]")
    assert text.endswith("[where the memory was allocated](1)\n[where the memory was freed](2)")
    flows = [flow["threadFlows"][0]["locations"] for flow in result["codeFlows"]]
    assert [[at(step["location"])[1] for step in flow] for flow in flows] == [[40, 30], [10], [20]]


def test_each_call_whose_failure_leads_to_the_bug_is_linked():
    seen = leaking((own(2),))
    mistake = seen.sightings[0]._replace(what=seen.sightings[0].what._replace(is_at_the_mistake=True))
    sightings = [mistake._replace(failure=Failure((own(line),), "malloc failed with ENOMEM")) for line in (8, 9)]
    result = result_of(replace(seen, sightings=sightings))
    assert [at(one)[1] for one in result["relatedLocations"]] == [8, 9]


def test_a_doubt_is_a_notification():
    (invocation,) = run_of(doubted())["invocations"]
    assert not invocation["executionSuccessful"]
    assert invocation["toolExecutionNotifications"][0]["message"] == {"text": "get /: it is refused"}
