"""Examples for the expressions of locations. `tests/hunting/test_routes.py` has nginx itself judge the same ones."""

import pytest

from proberlib.conf.examples import examples

# Each expression, without its start, and its first example.
FORMS = {
    r"img/\K\d+\.png$": "img/1.png",
    r"\p{L}+/\p{Lu}\pN\P{L}\p{^N}$": "a/A11a",
    r"[\p{Nd}\p{Pd}]{2}[^\p{L}\d]$": "11-",
    r"\Qa.b+(c)\E/\d$": "a.b+(c)/1",
    r"[\Q]^\E]x\Q.*": "]x.*",
    r"a\hb\H[\h]c$": "a ba c",
    r"[[:word:]]+[[:punct:]][[:^alpha:]][[:space:]][^[:alnum:]]$": "a-1 -",
    r"(?<y>\d{4})/(?'m'\d\d)/\k<y>\k{m}\g1\g{2}(?P=m)$": "1111/11/11111111111111",
    r"(?i)a(?-i)b(?i:c)(?s)d$": "abcd",
    r"(?x) a \  b [ ] c # a comment": "a b c",
    r"a(?#note)(?>b+)c++d{2}+\++$": "abcdd+",
    r"(?|(a)|(b))\x{41}\x42\o{103}\N\z": "aABCa",
    r"(?=shop)\w+/": "shop",
    r"(?=.*\.php$).+": ".php",
    r"(?!admin)\w+\b/(?<!x/)$": "a/",
    r"(a)?(?(1)b|c)$": "c",
    r"[]a][(?i)][^]]$": "aia",
    r"caf\xc3\xa9/é$": "café/é",
}


@pytest.mark.parametrize(("expression", "example"), FORMS.items())
def test_each_form_gets_its_example(expression, example):
    assert examples(expression)[0] == example


@pytest.mark.parametrize("expression", ["(", "[a", "a{99999}", r"\g{9}", "(?R)" * 3 + "("])
def test_an_expression_that_is_not_understood_gets_none(expression):
    assert examples(expression) == []


def test_a_verb_at_the_start_is_no_part_of_the_text():
    assert examples(r"(*UTF8)(*UCP)^/é\x{416}") == ["/éЖ"]
