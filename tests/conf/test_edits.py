"""Placeholders, additions and copies, without an nginx."""

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proberlib.conf import additions
from proberlib.conf.copies import CONF, Copies, edited_text
from proberlib.conf.placeholders import Filler, Placeholders
from proberlib.conf.prepare import complete_again, prepare, prepare_scenario
from proberlib.conf.reader import read_conf
from proberlib.errors import UsageError
from tests.conf.confs import confs, parsed, said_by, seeded, write_files

BUILT_IN = dict.fromkeys(["pid-path", "http-log-path", "http-client-body-temp-path", "http-scgi-temp-path"], "/var/x")
PACKAGED = {**BUILT_IN, "without-http_scgi_module": ""}
VALUES = Placeholders(81, Path("/b/objs"))


@pytest.fixture
def prefix(tmp_path):
    for name in "conf", "logs":
        (tmp_path / "prefix" / name).mkdir(parents=True)
    return tmp_path / "prefix"


def filled(text, prefix="/p", **values):
    filler = Filler(Placeholders(81, Path("/b/objs"), **values), Path(prefix))
    conf = read_conf(Path("/nowhere/nginx.conf"), text, fill=filler)
    filler.finish(conf)
    return conf


def test_every_placeholder():
    text = "@LOAD@|@BUILD_OBJS@|@PORT@|@PREFIX@|@PROBE@|@PROBE_ZONE@|@BACKEND_PORT@|@OTHER@"
    conf = filled(text, load="l;", probe="p;", probe_zone="z;", backend_port="82")
    assert conf.file.text == "l;|/b/objs|81|/p|p;|z;|82|@OTHER@"


def test_values_go_in_literally_in_order_and_everywhere():
    assert filled("@PROBE@", probe=r'& \1 # "q";').file.text == r'& \1 # "q";'
    assert filled("@PROBE@", probe="@PORT@ @BACKEND_PORT@", backend_port="82").file.text == "@PORT@ 82"
    assert filled("@PORT@ @PORT@\n# @PORT@").file.text == "81 81\n# 81"


def test_a_path_with_a_blank_stays_one_word():
    text = "listen unix:@PREFIX@/s;\nroot '@PREFIX@';\n# it's @PREFIX@\n@PROBER_HTTP@"
    expected = 'listen "unix:/a b/s";\nroot \'/a b\';\n# it\'s /a b\nroot "/a b";'
    assert filled(text, "/a b", http="root @PREFIX@;").file.text == expected


def test_directives_from_flags_may_hold_placeholders_comments_and_lines():
    conf = filled("a; # @PROBER_LOCATION@ goes below\nb { @PROBER_LOCATION@ }\nc;", location="x @PORT@;\ny; # why")
    assert conf.file.text == "a; # @PROBER_LOCATION@ goes below\nb { x 81;\ny; # why\n }\nc;"
    assert [directive.line for directive in conf.walk()] == [1, 2, 2, 2, 3]


@pytest.mark.parametrize("name", ["location", "http"])
def test_directives_with_nowhere_to_go_are_refused(name):
    with pytest.raises(UsageError, match=f"--{name} would go untested"):
        filled(f"a; # @PROBER_{name.upper()}@", **{name: "foo on;"})


def completed(text, configured=PACKAGED):
    conf = parsed(text)
    additions.add_own_paths(conf, configured)
    additions.add_process_settings(conf, foreground=False)
    additions.add_error_log(conf, Path("/nowhere"))
    return edited_text(conf.file)


def with_lines(text):
    return Counter((d.context, d.name, d.arguments, d.line) for d in parsed(text).walk())


@seeded
@given(confs())
def test_what_is_missing_is_added_once_and_nothing_moves(generated):
    text, said = generated
    after = completed(text)
    assert completed(after) == after and "scgi" not in after
    assert not with_lines(text) - with_lines(after)
    before, now = Counter(d[:2] for d in said), Counter(d[:2] for d in said_by(parsed(after)))
    for wanted in ((), "pid"), (("http",), "access_log"), (("http",), "client_body_temp_path"):
        assert now[wanted] == max(before[wanted], 1)
    for log in parsed(after).walk("error_log"):
        assert log.parent.value("error_log") == "logs/error.log"


@seeded
@given(confs(), st.randoms(use_true_random=False))
def test_any_edits_read_back_and_move_nothing(generated, random):
    conf = parsed(generated[0])
    for directive in list(conf.walk()):
        if random.random() < 0.2:
            directive.remove(why="test")
        elif random.random() < 0.4:
            directive.replace("a b\n", why="test")
        if directive.body is not None and random.random() < 0.5:
            directive.add("new", why="test", at_start=random.random() < 0.5, block=True).add("x", "{", why="test")
    again = parsed(edited_text(conf.file))
    assert said_by(again) == said_by(conf)
    assert all(now.line == was.line for now, was in zip(again.walk(), conf.walk(), strict=True) if was.span)


@seeded
@given(confs(), st.sampled_from(["index a", "events {", "index 'a"]))
def test_nothing_is_added_after_something_unfinished(generated, unfinished):
    assert completed(generated[0] + unfinished) == generated[0] + unfinished


def test_a_conf_that_needs_nothing_is_left_alone():
    text = "user nobody;\nerror_log /nowhere/logs/error.log info;\nhttp {\n}\n"
    assert completed(text, {}) == text


def test_forcing_a_directive_reaches_every_block_but_upstream():
    conf = parsed("http { upstream u { keepalive_requests 1; } server { keepalive_requests 2; } }")
    conf.force("keepalive_requests", "9", why="test")
    assert [(d.context[-1], d.first) for d in conf.walk("keepalive_requests")] == [
        *(("upstream", "1"), ("server", "9"), ("http", "9"))
    ]


def test_only_the_included_files_that_change_are_copied(tmp_path, prefix):
    files = {
        "nginx.conf": "http { include same/*; include a; include none/*; }",
        "same/x": "client_body_temp_path body;",
        "a": "server { include b; } server { include b; }",
        "b": "listen @PORT@;",
    }
    Copies(prepare(write_files(tmp_path, files), prefix, VALUES, PACKAGED), prefix)
    written = read_conf(prefix / CONF)
    assert [include.first for include in written.walk("include")] == [
        f"{tmp_path}/same/*",
        *(f"{prefix}/conf/included/{name}" for name in ("2-a", "1-b", "1-b")),
        "none/*",
    ]
    assert [d.first for d in written.walk("listen", "client_body_temp_path")] == ["body", "81", "81"]
    assert {name: (tmp_path / name).read_text() for name in files} == files


def test_a_scenarios_own_files_in_the_prefix_stay_where_its_driver_edits_them(tmp_path, prefix):
    (prefix / "conf/site").write_text("server { error_log /x/y; }")
    prepare_scenario(write_files(tmp_path, {"nginx.conf": "pid /x/pid; http { include site; }"}), prefix, VALUES, {})
    first = (prefix / CONF).read_text()
    complete_again(prefix, {})
    assert (prefix / CONF).read_text() == first and "pid /x/pid; http { include site; }" in first
    assert (prefix / "conf/site").read_text() == "server { error_log /x/y;  error_log logs/error.log; }"
