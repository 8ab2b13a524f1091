import re

import pytest

from proberlib.errors import UsageError
from proberlib.upstream.script import Fault, load_script, parse_script

SAMPLE = r"""# a comment
proto memcached  # another
seed plain two words # kept
seed empty ""
seed quoted "a"
seed a\x20b \r\n\0\x41
fault on=GET:2 action=drip bytes=3 ms=10 # why
fault on=get:* action=raw data=VALUE a=b # kept\r\n
fault on=idle action=close_after
"""


def test_what_a_script_says():
    script = parse_script(SAMPLE.encode(), "backend")
    assert script.seeds == {b"plain": b"two words # kept", b"empty": b"", b"quoted": b'"a"', b"a b": b"\r\n\0A"}
    assert script.faults == [
        Fault("get", 2, "drip", piece_bytes=3, ms=10),
        Fault("get", None, "raw", data=b"VALUE a=b # kept\r\n"),
        Fault("idle", None, "close_after"),
    ]


def test_as_an_editor_on_windows_saves_it(tmp_path):
    saved = "\ufeff" + SAMPLE.replace("\n", "\r\n\r\n\t").replace(" action", "\taction")
    (tmp_path / "backend").write_bytes(saved.encode())
    assert load_script(tmp_path / "backend") == parse_script(SAMPLE.encode(), "backend")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("falut on=get:1", 'unknown directive "falut"; the nearest is "fault"'),
        ("proto redis", "one proto line"),
        ("seed key", "the value is missing"),
        (r"seed key \q", "is no escape"),
        ("fault action=rst", "a fault needs on="),
        ("fault on=get action=rst", "on= takes COMMAND:N"),
        ("fault on=idle:2 action=rst", "on= takes COMMAND:N"),
        ("fault on=get:0 action=rst", "not a whole number from 1"),
        ("fault on=get:1 action=reset", 'unknown action "reset"; the nearest is "rst"'),
        ("fault on=get:1 action=drip ms=1", "drip needs bytes="),
        ("fault on=get:1 action=drip ms=1 bytes=0", "not a whole number from 1"),
        ("fault on=get:1 action=rst after=1", "rst takes no after="),
        ("fault on=get:1 action=truncate afetr=1", 'unknown parameter "afetr"'),
        ("fault on=get:1 action=truncate after=1 after=2", "after= is given twice"),
        ("fault on=get:1 action=truncate after=1 then=stop", 'unknown ending "stop"'),
        ("fault on=get:1 rst", '"rst" is not KEY=VALUE'),
        ("fault on=set:9 action=stall", "the one on line 2 has the same on="),
        ("chunked", "chunked means nothing to proto memcached"),
        ("header Content-Length: 1", "the server sets Content-Length itself"),
        (r"header A: b\r\nC: d", "is not NAME: VALUE"),
        ("interim 101", "101 is no interim reply"),
    ],
)
def test_a_mistake_is_fatal_and_names_its_line(line, message):
    with pytest.raises(UsageError, match=f"^backend:3: .*{re.escape(message)}"):
        parse_script(f"proto memcached\nfault on=set:9 action=rst\n{line}\n".encode(), "backend")


@pytest.mark.parametrize(
    ("data", "message"), [(b"", "a proto line is missing"), ("proto http".encode("utf-16"), "UTF-16")]
)
def test_a_file_that_is_no_script(data, message):
    with pytest.raises(UsageError, match=message):
        parse_script(data, "backend")
