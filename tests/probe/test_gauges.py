import marshal
import operator

import pytest

import proberlib
from proberlib.probe import document
from proberlib.probe.gauges import UnavailableKind
from proberlib.probe.link import from_message, to_message
from proberlib.probe.snapshot import NoSnapshot, ProcessSnapshot, Snapshot

OPERATORS = [
    operator.eq,
    operator.ne,
    operator.lt,
    operator.ge,
    operator.add,
    operator.sub,
    operator.mul,
    operator.truediv,
]


@pytest.mark.parametrize("operation", OPERATORS)
def test_unavailable_refuses_arithmetic_and_comparison_from_either_side(operation):
    missing = proberlib.Unavailable("because")
    for left, right in ((missing, missing), (missing, 1), (1, missing)):
        with pytest.raises(proberlib.GaugeUnavailable, match="because"):
            operation(left, right)


@pytest.mark.parametrize("convert", [bool, int, float])
def test_unavailable_is_not_truth_or_a_number(convert):
    with pytest.raises(AssertionError):
        convert(proberlib.Unavailable("because"))


def test_the_kind_of_an_unavailable_gauge_survives_the_runners_socket():
    sent = Snapshot([ProcessSnapshot(7, "worker", {"fds": proberlib.Unavailable("because", UnavailableKind.DENIED)})])
    received = from_message(marshal.loads(marshal.dumps(to_message(sent))))["fds"]
    assert (received.reason, received.kind) == ("because", UnavailableKind.DENIED)


def test_the_sentinel_becomes_unavailable_and_back():
    process = document.parse(b'{"pid":7,"fds":-1,"smaps":{"pss":-1},"zone":{"drift":-1}}')
    assert isinstance(process.get("pss"), proberlib.Unavailable)
    assert process.get("drift") == -1
    assert '"fds":-1' in document.render(process)
    with pytest.raises(proberlib.GaugeUnavailable, match='gauge "fds" is unavailable'):
        proberlib.delta(Snapshot([process]), Snapshot([process]), "fds")


@pytest.mark.parametrize("body", [b"", b"<html>", b"[1]", b'{"ppid":7}', b'{"pid":"7"}', b"[" * 100_000])
def test_a_body_that_is_no_document_is_refused(body):
    with pytest.raises(NoSnapshot):
        document.parse(body)


def test_a_misspelt_gauge_gets_a_suggestion():
    assert "did you mean cycle_used" in document.parse(b'{"pid":7}').get("cycle_usd").reason
