from collections import Counter
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from proberlib.server import conf
from proberlib.server.binary import Nginx
from proberlib.server.confine import confine
from tests.server.confs import confs, seeded

PREFIX = Path("/nowhere")
BUILT_IN = dict.fromkeys(["pid-path", "http-log-path", "http-client-body-temp-path", "http-scgi-temp-path"], "/var/x")
PACKAGED = Nginx(Path("nginx"), "nginx", "1.22.1", {**BUILT_IN, "without-http_scgi_module": ""})
FROM_SOURCE = Nginx(Path("nginx"), "nginx", "1.29.0", {})


def with_lines(text):
    return [(*d[:3], text.count("\n", 0, d.end)) for d in conf.parse(text) if d.name != "http"]


@seeded
@given(confs())
def test_what_is_missing_is_added_once_and_nothing_moves(generated):
    text, said = generated
    confined = confine(text, PACKAGED, PREFIX)
    assert confine(confined, PACKAGED, PREFIX) == confined
    assert not Counter(with_lines(text)) - Counter(with_lines(confined))

    before, after = Counter(d[:2] for d in said), Counter(d[:2] for d in conf.parse(confined))
    for wanted in ((), "pid"), (("http",), "access_log"), (("http",), "client_body_temp_path"):
        assert after[wanted] == max(before[wanted], 1)
    assert ("logs/error.log",) in conf.Conf(confined, PREFIX).all("error_log")
    assert "scgi" not in confined


@seeded
@given(confs(), st.sampled_from(["index a", "events {", "index 'a"]))
def test_nothing_is_added_after_something_unfinished(generated, unfinished):
    assert confine(generated[0] + unfinished, PACKAGED, PREFIX).endswith(unfinished)


def test_a_conf_that_needs_nothing_is_left_alone():
    text = "user nobody;\nerror_log /nowhere/logs/error.log info;\nhttp {\n}\n"
    assert confine(text, FROM_SOURCE, PREFIX) == text


def test_what_an_included_file_sets_counts(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/paths").write_text("client_body_temp_path body;")
    confined = confine("http { include paths; }", PACKAGED, tmp_path, foreground=True)
    assert "client_body_temp_path" not in confined and "access_log" in confined and "daemon off;" in confined
