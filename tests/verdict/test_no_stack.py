"""No finding is left with neither a stack nor the reason for that."""

import json
from dataclasses import replace

import pytest

from proberlib.report import hunt_json
from proberlib.report.notes import notes
from proberlib.verdict.findings import Incident
from tests.verdict.made_up import block, decided, halted, leaking


def reasons(report):
    return [note for note in notes(report) if note.startswith("No stack: ")]


@pytest.mark.parametrize("incident", Incident)
def test_each_incident_has_a_reason_unless_it_has_a_stack(incident):
    with_stack = halted(incident)
    for seen in (replace(with_stack, sightings=[]), halted(incident, stack=())):
        (reason,) = reasons(decided(seen))
        assert incident.words in reason
    assert reasons(decided(with_stack)) == []


def test_a_leak_beside_one_that_has_a_stack_has_its_reason():
    traced, other = leaking(), leaking((), gauge="fds")
    seen = replace(traced, findings=[*traced.findings, *other.findings])
    (reason,) = reasons(decided(seen))
    assert ("the worker's fds" in reason, "heap_chunks" in reason) == (True, False)
    assert json.loads(hunt_json.render(decided(seen)))["operations"][0]["untraced"] in reason
    assert reasons(decided(blocks=[block(seen)])) == [reason]


def test_an_obstacle_is_the_better_reason():
    assert reasons(decided(leaking((), untraced="ptrace is forbidden"))) == ["No stack: ptrace is forbidden."]


def test_more_time_is_not_advised_where_nothing_is_traced():
    (reason,) = reasons(decided(leaking((), gauge="lua_bytes", process="master")))
    assert ("only in a worker" in reason, "--max-seconds" in reason) == (True, False)
