import ctypes
import platform

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberlib.errors import UsageError
from proberlib.rules.pattern import compile_posix


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        (r"^[[:digit:]]{3}$", "404", "404\n"),
        (r"a.b", "a\nb", "ab"),
        (r"^b", "ba", "a\nb"),
        (r"\d", "d", "1"),
        (r"[\n]", "\\", "\n"),
        (r"[]a]", "]", "b"),
        (r"[^]a]", "b", "]"),
        (r"^a+?b", "b", "cb"),
        (r"^a++a$", "aa", "a"),
        (r"\<in\>", "log in", "login"),
        (r"\[(crit|alert)\] a)", "[alert] a)", "[ALERT] a)"),
        (r"(a)\11", "aa1", "a\t"),
    ],
)
def test_posix_meaning_for_text_and_bytes(pattern, matched, unmatched):
    for convert in (str, str.encode):
        assert compile_posix(convert(pattern)).search(convert(matched))
        assert not compile_posix(convert(pattern)).search(convert(unmatched))


@pytest.mark.parametrize(
    "pattern",
    [
        *("", "(", "[a", "[]", "a\\", "*a", "(?i)a", "a{", "a{2,1}", "[z-a]", "[[:word:]]", r"\1"),
        *("[" + "[:digit:]" * 999, "[[:" * 9999, "a" * 40000),
        *("a{40000}", "(a{30000}){30000}", "(" * 5000 + ")" * 5000),
    ],
    ids=lambda pattern: pattern[:20],
)
def test_bad_patterns_are_usage_errors(pattern):
    with pytest.raises(UsageError, match="not a POSIX extended regular expression"):
        compile_posix(pattern)


PIECES = [*"ab1-.*+?|()^$[]", "{2}", "{1,2}", "{,1}", "[^", "[:digit:]", "[.-.]", "a-c", r"\.", r"\d", r"\w"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="compares with glibc's regexec")
@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=7), st.lists(st.text("ab1d-.]\\", max_size=4)))
def test_agrees_with_the_c_library(pieces, texts):
    pattern = "".join(pieces).encode()
    libc, compiled, extended_nosub = ctypes.CDLL(None), ctypes.create_string_buffer(256), 1 | 8
    if libc.regcomp(compiled, pattern, extended_nosub) != 0:
        return
    expected = [libc.regexec(compiled, text.encode(), 0, None, 0) == 0 for text in texts]
    libc.regfree(compiled)
    assert [bool(compile_posix(pattern).search(text.encode())) for text in texts] == expected
