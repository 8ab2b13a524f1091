import os

import crossplane
import pytest
from hypothesis import given
from hypothesis import strategies as st

from proberlib.conf import syntax
from proberlib.conf.listeners import listeners, main_listener, speaks_tls
from proberlib.conf.reader import read_conf
from proberlib.errors import UsageError
from tests import support
from tests.conf.confs import confs, parsed, said_by, seeded, write_files


def by_crossplane(path):
    def flat(directives):
        for directive in (directive for directive in directives if directive["directive"] != "#"):
            yield directive["line"], directive["directive"], directive["args"]
            yield from flat(directive.get("block", ()))

    payload = crossplane.parse(str(path), single=True, check_ctx=False, check_args=False)
    assert payload["status"] == "ok", payload["errors"]
    return list(flat(payload["config"][0]["parsed"]))


def by_us(path):
    conf = read_conf(path, find=lambda _: [])
    assert conf.file.fault is None
    return [(directive.line, directive.name, list(directive.arguments)) for directive in conf.everything()]


@seeded
@given(generated=confs())
def test_any_layout_reads_as_what_it_says_and_as_crossplane_reads_it(tmp_path_factory, generated):
    text, said = generated
    assert said_by(parsed(text)) == said
    path = write_files(tmp_path_factory.getbasetemp(), {"nginx.conf": text})
    assert by_us(path) == by_crossplane(path)


def test_the_distributions_confs_read_as_crossplane_reads_them():
    paths = [path for path in (support.DEBS / "etc/nginx").rglob("*") if path.is_file()]
    assert len(paths) > 10
    for path in paths:
        assert by_us(path) == by_crossplane(path), path


@seeded
@given(st.text("ab {};#\"'\\$\n[]=-", max_size=40), st.sampled_from(["", "x_by_lua_block {"]))
def test_any_text_is_read_to_its_end(text, start):
    text = start + text
    assert "".join("".join(token.text for token in syntax.tokens(text)).split()) == "".join(text.split())
    assert all(text[directive.span[2]] in ";{}" for directive in parsed(text).everything())


@seeded
@given(st.text("an/ ;{}#$\"'\\\t\né", max_size=12))
def test_a_quoted_value_reads_back_from_one_line(value):
    assert "\n" not in syntax.quote(value)
    assert said_by(parsed(f"root {syntax.quote(value)};")) == [((), "root", (value,))]


def test_two_directives_on_one_line():
    assert parsed("pid x; worker_processes 4;").value("worker_processes") == "4"


def test_a_script_is_kept_whole():
    script = " t = {#x, '}'} -- it's }\n s = [=[ } ]=] pid = 1; "
    conf = parsed(f"http {{ set_by_lua_block $a {{{script}}} access_log off; }}")
    assert [(d.name, d.script, d.line) for d in conf.walk()][1:] == [
        ("set_by_lua_block", script, 1),
        ("access_log", None, 2),
    ]


def test_the_lines_of_a_table_are_not_directives():
    assert not list(parsed("http { map $a $b { pid /x; error_log 1; } }").walk("pid", "error_log"))


def test_includes_and_globs_give_each_directive_its_file_line_and_context(tmp_path):
    files = {
        "nginx.conf": "http {\n include sites/[^x]*;\n}",
        "sites/b": "\r\n\r\nserver { include part; }",
        "sites/a": "\ufeffserver { location / { include part; } }",
        "sites/.hidden": "root hidden;",
        "sites/x": "root excluded;",
        "part": "\nroot here;",
    }
    conf = read_conf(write_files(tmp_path, files))
    assert [server.where for server in conf.blocks("http", "server")] == [
        f"{tmp_path}/sites/{at}" for at in ("a:1", "b:3")
    ]
    assert [(root.where, root.context) for root in conf.walk("root")] == [
        (f"{tmp_path}/part:2", ("http", "server", "location")),
        (f"{tmp_path}/part:2", ("http", "server")),
    ]


def test_the_effective_value_is_the_innermost():
    conf = parsed("http { keepalive_timeout 0; server { location /a { keepalive_timeout 5; } location /b {} } }")
    assert [location.effective("keepalive_timeout").first for location in conf.walk("location")] == ["5", "0"]
    assert conf.effective("keepalive_timeout") is None


def test_listeners():
    conf = parsed("""
        http {
            server { listen unix:/s:1; listen 83 quic; listen [::1]:81; listen 82 proxy_protocol; listen localhost; }
            server { listen [::1]:81 ssl default_server; listen *:82; listen 127.0.0.2; http2 on; }
        }
        stream { server { listen 9000-9010; } }
    """)
    assert [(each.section, each.address, each.port, len(each.servers)) for each in listeners(conf)] == [
        *(("http", "unix:/s:1", None, 1), ("http", "127.0.0.1", 83, 1), ("http", "::1", 81, 2)),
        *(("http", "127.0.0.1", 82, 2), ("http", "localhost", 80, 1), ("http", "127.0.0.2", 80, 1)),
        ("stream", "127.0.0.1", 9000, 1),
    ]
    assert speaks_tls(conf, 81) and not speaks_tls(conf, 82)
    assert main_listener(conf, 1).http2 and main_listener(conf, 82).proxy_protocol


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("a {\n b\n}", 'unexpected "}" in /nowhere/nginx.conf:3'),
        ("a {\n", 'unexpected end of file, expecting "}" in /nowhere/nginx.conf:2'),
        ("a 'b;\n", 'unexpected end of file, expecting ";" or "}" in /nowhere/nginx.conf:2'),
        ("a;;", 'unexpected ";" in /nowhere/nginx.conf:1'),
    ],
)
def test_an_error_in_the_syntax_is_noted(text, fault):
    assert parsed(text).file.fault == fault


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"a": "\ninclude nginx.conf;"}, r"/a:2: the includes go round in a circle"),
        ({"a/b": ""}, r"nginx.conf:1: cannot read .*/a: Is a directory"),
        ({"a": "a\0"}, r"nginx.conf:1: .*/a holds NUL bytes"),
        ({"a": "a {" * 100}, r"/a:1: blocks are nested more than 64 deep"),
        ({"a": "#" * (syntax.MAX_CONF_BYTES + 1)}, "larger than 16 MiB"),
        ({"a": "include [[:alpha:]];"}, "cannot follow a pattern"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(tmp_path, files, said):
    with pytest.raises(UsageError, match=said):
        read_conf(write_files(tmp_path, {"nginx.conf": "include a;", **files}))


def test_an_included_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(UsageError, match="is a pipe"):
        read_conf(write_files(tmp_path, {"nginx.conf": "include a;"}))


def test_a_file_comes_back_byte_for_byte_but_for_its_bom_and_line_ends(tmp_path):
    path = tmp_path / "nginx.conf"
    path.write_bytes(b"\xef\xbb\xbfa \xe9;\r\nb;\rc;\n")
    syntax.write_text(path, syntax.read_text(path))
    assert path.read_bytes() == b"a \xe9;\nb;\nc;\n"
