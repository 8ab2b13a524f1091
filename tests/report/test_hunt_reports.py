import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from proberlib.report import cases, hunt_html, hunt_text
from proberlib.trace.stack import Frame, Leak
from proberlib.verdict.causes import Sighting
from proberlib.verdict.doubts import Doubt, DoubtKind
from proberlib.verdict.findings import Finding, Key, Label
from proberlib.verdict.observations import NotRun, Observation
from tests.verdict.made_up import clean, decided

HOSTILE = '<script>alert("x")</script>\x1b[2J\n'
LEAKING = Observation(
    Label("get", HOSTILE),
    series={Key("worker", "fds"): [(0, 9), (5, 14), (10, 19)], Key("master", "fds"): [(0, 8), (10, 8)]},
    findings=[Finding("get", "worker", "fds", 1.0, [HOSTILE], 10, HOSTILE)],
    logged=[HOSTILE],
)
REPORT = decided(LEAKING, Observation(Label("reload"), doubts=[Doubt(DoubtKind.CUT_SHORT, "it ended early")]))


def test_the_page_plots_each_gauge_and_loads_nothing_else():
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(hunt_html.render(REPORT))

    assert [attributes["points"].split() for tag, attributes in tags if tag == "polyline"] == [
        ["8.0,72.0", "110.0,41.0", "212.0,10.0"],
        ["8.0,41.0", "212.0,41.0"],
    ]
    assert not {"script", "link", "img"} & {tag for tag, _ in tags}
    assert all(attributes["href"].startswith("#") for tag, attributes in tags if tag == "a")


def test_text_in_a_pipe_is_plain_and_a_terminal_gets_colour(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    plain = hunt_text.render(REPORT)
    assert "\x1b" not in plain
    assert plain.endswith("verdict: leak")
    assert hunt_text.render(REPORT, colour=True).endswith("verdict: \x1b[1;31mleak\x1b[0m")


def traced_report(source, accept=()):
    finding = REPORT.findings[0]
    stack = (
        Frame("foo.so", 16, HOSTILE, "../src/foo.c", 2, str(source), "module"),
        Frame("nginx", 9, object_kind="nginx"),
    )
    traced = replace(LEAKING, sightings=[Sighting(Leak("descriptor", stack, 8), 8, "worker", [finding])])
    return decided(traced, clean(Label("post")), not_run=[NotRun("timers", "/", "none is pending")], accept=accept)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A repository whose module was built somewhere else."""
    (tmp_path / ".git").mkdir()
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "foo.c").write_bytes(b"\xef\xbb\xbf/* \xe9 */\r\nif (a < b) open(path);\r\nreturn;\r\n")
    monkeypatch.chdir(tmp_path)
    return traced_report("/build/foo-1.0/src/foo.c")


def test_the_page_leads_with_the_source_and_folds_the_flat_plots(checkout):
    page = hunt_html.render(checkout)
    assert re.search(r'class="faulty"><i> +2  </i>if \(a &lt; b\) open\(path\);</span>', page)
    assert page.index('faulty"><i>') < page.index("<th>operation") < page.index("<summary>1 flat</summary>")
    assert "<script" not in page


def test_junit_has_a_case_for_each_trial(checkout):
    def states(report):
        return [case[0].tag for case in ElementTree.fromstring(cases.as_junit(report)).iter("testcase")]

    assert states(checkout) == ["failure", "system-out", "skipped"]
    assert states(traced_report("foo.c", ["foo.so"])) == ["system-out", "system-out", "skipped"]
    assert states(REPORT) == ["failure", "error"]
    assert states(decided(not_run=checkout.not_run)) == ["skipped", "error"]


def test_shapes_that_were_left_out_are_named_in_their_test_case():
    report = decided(clean(), not_run=[NotRun("variety", None, "no HTTP/2", ("http2", "http2-head"))])
    [skipped] = [case for case in cases.cases(report) if case.state == "skipped"]
    assert "http2-head" in skipped.name
