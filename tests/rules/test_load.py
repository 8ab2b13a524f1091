import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberlib.errors import UsageError
from proberlib.rules import load as loading
from proberlib.rules.directives import USAGE
from proberlib.rules.load import load, parse

seeded = settings(derandomize=True, max_examples=150, deadline=None)
MANUAL = (Path(__file__).parents[2] / "docs/rule-files.md").read_text()


def cases_of(text):
    return list(parse(text if isinstance(text, bytes) else text.encode(), "a.rule"))


def case_of(lines):
    """Lines are separated by "; ". The first is line 2 of its file."""
    [case] = cases_of("name a\n" + lines.replace("; ", "\n"))
    return case


def meaning(cases):
    def fields(scope):
        return {key: value for key, value in vars(scope).items() if key not in ("line", "lines", "hint", "exchanges")}

    return [(fields(case), [fields(exchange) for exchange in case.exchanges]) for case in cases]


@pytest.mark.parametrize(
    ("lines", "sent"),
    [
        (r"send a\r\n\t\\\"\0", b'a\r\n\t\\"\0'),
        (r"send \012\x4\x414", b"\x0012\x04A4"),
        ("send \t a # b \t", b"a # b \t"),
        (r"send \x20a; send; send b" + "\\", b" ab\\"),
        ("repeat 2  a ; repeat +1\tb", b" a  a b"),
        ("repeat 3  ", b"   "),
        ("send a;   # a comment; send b", b"ab"),
        ("send a\rb\x0cc", b"a\rb\x0cc"),
        pytest.param("send " + "x" * 9000, b"x" * 9000, id="long line"),
    ],
)
def test_the_request_is_exactly_what_was_written(lines, sent):
    assert case_of(lines).exchanges[0].request() == sent


def test_name_opens_a_case_and_may_be_empty_or_repeated():
    assert [case.name for case in cases_of("name\nname a # b \n\n \t\nname a # b")] == ["", "a # b", "a # b"]


def test_case_directives_may_stand_in_a_block_and_the_last_source_wins():
    case = case_of("from 127.0.0.2; block one; send a; from 127.0.0.3; dechunk; block two; send b; dechunk")
    assert case.source == "127.0.0.3"
    assert [(block.name, block.request()) for block in case.exchanges] == [("one", b"a"), ("two", b"b")]


@pytest.mark.parametrize(
    ("written", "value"), [('"a b"', "a b"), ("a  b ", "a  b"), ('""', ""), ('"', '"'), (r'""\n""', r'"\n"')]
)
def test_a_value_is_the_rest_of_the_line_less_one_pair_of_quotes(written, value):
    assert case_of(f"probe flavor == {written}").probes[0].value == value


@pytest.mark.parametrize(
    ("lines", "line", "message"),
    [
        ("detla fds == 0", 2, 'unknown directive "detla"; the nearest is "delta"'),
        ("send\xa0a", 2, "no-break space"),
        ("SEND a", 2, 'the nearest is "send"'),
        ("send a; ; send b", 4, "outside a case"),
        (r"send \q", 2, "no escape"),
        (r"send \xg", 2, "no escape"),
        ("repeat 3", 2, "text is missing"),
        ("pause 1ms", 2, "not a whole number from 1 to 10000"),
        ("pause 1_0", 2, "not a whole number"),
        ("pause " + "9" * 5000, 2, "not a whole number"),
        ("pause 5 # why", 2, "a comment needs a line of its own"),
        ("send_slow 5", 2, "usage: send_slow BYTES MS"),
        ("dechunk yes", 2, "not expected"),
        ("expect stauts=200", 2, 'did you mean "status="'),
        ("expect status=2xx", 2, "not a whole number"),
        ("expect body~ ", 2, "nothing follows"),
        ("expect_not status=200", 2, "not understood"),
        ("error_code_like (", 2, "not a POSIX extended"),
        ("no_error_log", 2, "missing"),
        ("block", 2, "missing"),
        ("from localhost", 2, "not an IPv4 address"),
        ("probe fds==1", 2, "three arguments"),
        ("probe fds => 1", 2, "no operator"),
        ('probe flavor ~ ""', 2, "could never fail"),
        ("delta fds ~ 1", 2, "compares numbers"),
        ("probe_baseline fds ~ 1", 2, "compares numbers"),
        ("fanout 4 5", 2, "from 2 to 4"),
        ("fanout 2; zone_invariant coherant a", 3, 'did you mean "coherent"'),
        ("fanout 2; zone_invariant coherent a == 1", 3, "not expected"),
        ("fanout 2; zone_invariant at_rest a", 3, "three arguments"),
        ("xfail; xfail", 3, "once in a case, and is on line 2"),
        ("block a; send a; gunzip; gunzip", 5, "once in a block"),
        ("abort 0; hold 1", 3, "exclude each other"),
        ("expect_close_within 0; expect_idle 1", 3, "exclude each other"),
        ("shutdown 0; abort 1", 3, "exclude each other"),
        ("expect status=200; hold 1", 3, "no response is read"),
        ("abort 1; error_code_like 2", 3, "no response is read"),
        ("expect_idle 1; recv_slow 1 1", 3, "no response is read"),
        ("expect_idle 5000", 2, "below -t"),
        ("expect_close_within 5000", 2, "below -t"),
        ("dechunk; block a; send a", 3, "dechunk on line 2 stands before the first block"),
        ("block a; block b; send b", 2, "sends nothing"),
        ("block a; send a; hold 1; block b; send b", 4, "only the last block"),
        ("block a; send a; block b; send b; so_rcvbuf 128", 6, "first block"),
        ("concurrent 2; probe_baseline fds == 0", 2, "needs a probe or delta"),
        ("concurrent 2; delta fds == 0; block a; send a", 4, "exclude each other"),
        ("concurrent 2; delta fds == 0; abort 0", 4, "exclude each other"),
        ("concurrent 2; delta fds == 0; recv_slow 1 1; expect_close_within 1", 5, "exclude each other"),
        ("concurrent 2; delta fds == 0; fanout 2", 4, "exclude each other"),
        ("fanout 2; block a; send a", 3, "exclude each other"),
        ("open_conns 1; delta fds == 0", 2, "needs a probe"),
        ("zone_invariant coherent a", 2, "needs a fanout"),
        ("quiesce fds", 2, "needs a probe or delta"),
        ("repeat 100000 " + "x" * 100_000, 2, "at most 256 MiB"),
        ("send " + "x" * (1 << 20), 2, "at most 1 MiB"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_load_error_names_the_file_the_line_and_the_cause(lines, line, message):
    with pytest.raises(UsageError, match=rf"^a\.rule:{line}: .*{re.escape(message)}"):
        case_of(lines)


@pytest.mark.parametrize(
    ("template", "low", "high"),
    [
        ("repeat {} a", 1, 100_000),
        ("pause {}", 1, 10_000),
        ("send_slow {} 1", 1, 4096),
        ("send_slow_chunks {}", 1, 10_000),
        ("shutdown {}", 0, 2),
        ("hold {}", 1, 10_000),
        ("recv_slow {} 10000", 1, 4096),
        ("so_rcvbuf {}", 128, 1048576),
        ("expect_close_within {}", 0, 4999),
        ("probe a == 1; open_conns {}", 1, 512),
        ("probe a == 1; concurrent {}", 2, 64),
        ("probe a == 1; quiesce a {}", 1, 30_000),
        ("fanout {}", 2, 64),
        ("send_slow 2 {}; send abc", 1, 5000),
        ("send_slow 1 {}; send ab; pause 2000; send cdefg", 1, 4000),
        ("send_slow_chunks {}; send 123456", 1, 5000),
        ("block a; send a; pause 6000; block b; send b; hold {}", 1, 4000),
    ],
)
def test_a_range_holds_its_ends_and_no_more(template, low, high):
    for inside, outside in (low, low - 1), (high, high + 1):
        case_of(template.format(inside))
        with pytest.raises(UsageError):
            case_of(template.format(outside))


@pytest.mark.parametrize(
    ("lines", "most"),
    [("expect body~a; error_code_like 2; ", 16), ("pause 1; ", 16), ("block a; send a; ", 16), ("delta a == 0; ", 32)],
)
def test_counted_directives(lines, most):
    case_of(lines * most)
    with pytest.raises(UsageError, match="at most"):
        case_of(lines * (most + 1))


@pytest.mark.parametrize(
    ("data", "cause"), [("name a\n".encode("utf-16"), "UTF-16"), (b"name a\rsend b\r", "CR alone")]
)
def test_a_file_saved_in_another_form_is_refused_by_name(data, cause):
    with pytest.raises(UsageError, match=cause):
        cases_of(data)


def test_files_that_cannot_be_read(tmp_path):
    for path, cause in (tmp_path / "no", "No such file"), (tmp_path, "directory"), ("/dev/zero", "32 MiB"):
        with pytest.raises(UsageError, match=cause):
            load([str(path)])


def test_the_limit_on_cases_spans_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "MAX_CASES", 1000)
    (path := tmp_path / "a").write_text("name a\n" * 500)
    assert len(load([str(path)] * 2)) == 1000
    with pytest.raises(UsageError, match="a:1: a run holds at most 1000 cases"):
        load([str(path)] * 3)


def test_the_manual_covers_every_directive_and_its_example_loads():
    assert [directive for directive in USAGE if not re.search(rf"`{directive}\b", MANUAL)] == []
    assert len(cases_of(MANUAL.split("```")[1])) == 2


@seeded
@given(st.binary(min_size=1), st.integers(1, 5))
def test_any_bytes_can_be_sent(data, times):
    text = b"".join(b"%c" % byte if 32 < byte != 92 else b"\\x%02X" % byte for byte in data)
    [case] = cases_of(b"name a\nsend %s\nrepeat %d %s" % (text, times, text))
    assert case.exchanges[0].request() == data * (times + 1)
    assert case.exchanges[0].length == len(data) * (times + 1)


LINES = ["name é", r"send a \r\n ", "send b\\", "repeat 2  x", "expect body~a b", "pause 1", 'probe a == "b"']


@seeded
@given(
    st.lists(st.sampled_from(LINES), max_size=12),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["", "\t", "   "]),
    st.sampled_from(["\n", "\r\n", "\r\n  # note\r\n"]),
    st.booleans(),
)
def test_how_a_file_was_saved_changes_nothing(lines, bom, indent, newline, ends_in_newline):
    lines = ["name a", *lines]
    saved = bom + newline.join(indent + line for line in lines) + newline * ends_in_newline
    assert meaning(cases_of(saved)) == meaning(cases_of("\n".join(lines)))


WORDS = st.sampled_from([b"0", b"2", b"-1", b"==", b"~", b'"', b"\\", b"body~", b"status=", b"at_rest", b"("])


@settings(seeded, max_examples=400)
@given(
    st.lists(st.tuples(st.sampled_from(sorted(USAGE)), st.lists(WORDS | st.binary(max_size=3), max_size=4)), max_size=3)
)
def test_any_file_loads_or_is_refused_in_one_line(lines):
    data = b"name a\n" + b"\n".join(b" ".join([directive.encode(), *words]) for directive, words in lines)
    try:
        assert cases_of(data)[0].name == "a"
    except UsageError as error:
        assert re.fullmatch(r"a\.rule:\d+: [^\n]+", str(error))
