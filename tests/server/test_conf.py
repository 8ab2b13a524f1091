import pytest
from hypothesis import given
from hypothesis import strategies as st

from proberlib.errors import UsageError
from proberlib.server import conf
from tests.server.confs import confs, seeded


@seeded
@given(confs())
def test_any_layout_reads_as_what_it_says(generated):
    text, said = generated
    directives = list(conf.parse(text))
    assert [directive[:3] for directive in directives] == said
    assert all(text[directive.end] in ";}" for directive in directives)


@seeded
@given(st.text("ab {};#\"'\\$\n[]=-", max_size=40), st.sampled_from(["", "x_by_lua_block {"]))
def test_any_text_is_read_to_its_end(text, start):
    ends = [directive.end for directive in conf.parse(start + text)]
    assert ends == sorted(set(ends)) and all(end < len(start + text) for end in ends)


@seeded
@given(st.text("a/ ;{}#\"'\\\té", max_size=12))
def test_a_quoted_value_reads_back(value):
    assert [directive.arguments for directive in conf.parse(f"root {conf.quote(value)};")] == [(value,)]


def test_lua_is_passed_over():
    text = "http { content_by_lua_block { t = {#x, '}'} -- it's }\n s = [=[ } ]=] } access_log off; }"
    assert conf.Conf(text, conf.Path()).all("access_log", "http") == [("off",)]


def test_includes_are_followed_but_not_in_a_circle(tmp_path):
    (tmp_path / "nginx.conf").write_text("http { include *.inc; }")
    (tmp_path / "a.inc").write_text("include a.inc; server { listen [::1]:81 ssl; listen 82; listen 83 quic; }")
    (tmp_path / "b.inc").write_text("server { listen unix:/s:1; }")
    parsed = conf.Conf.read(tmp_path / "nginx.conf")
    assert parsed.listeners() == [("::1", 81, True), ("", 82, False)]
    assert parsed.speaks_tls(81) and not parsed.speaks_tls(82)


def test_a_file_comes_back_byte_for_byte_but_for_its_bom_and_line_ends(tmp_path):
    path = tmp_path / "nginx.conf"
    path.write_bytes(b"\xef\xbb\xbfa \xe9;\r\nb;\rc;\n")
    conf.write_text(path, conf.read_text(path))
    assert path.read_bytes() == b"a \xe9;\nb;\nc;\n"


def test_a_file_that_cannot_be_a_conf_is_refused(tmp_path):
    path = tmp_path / "nginx.conf"
    with pytest.raises(UsageError, match="cannot read"):
        conf.read_text(path)
    path.write_bytes(b"#" * (conf.MAX_CONF_BYTES + 1))
    with pytest.raises(UsageError, match="larger than 16 MiB"):
        conf.read_text(path)
