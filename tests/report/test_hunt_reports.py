from html.parser import HTMLParser

from proberlib.hunting.findings import Finding, Key
from proberlib.hunting.results import Report, Trial
from proberlib.report import hunt_html, hunt_text

HOSTILE = '<script>alert("x")</script>\x1b[2J\n'
REPORT = Report(
    [
        Trial(
            "get",
            HOSTILE,
            series={Key("worker", "fds"): [(0, 9), (5, 14), (10, 19)], Key("master", "fds"): [(0, 8), (10, 8)]},
            findings=[Finding("get", "worker", "fds", 1.0, [HOSTILE], 10, HOSTILE)],
            logged=[HOSTILE],
        ),
        Trial("reload", doubt="it ended early"),
    ]
)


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
