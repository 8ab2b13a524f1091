"""The guesses, the search and the narrowing of flags, with no server."""

from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberlib.conf.flags import Flag
from proberlib.hunting.explore import clues, guesses
from proberlib.hunting.explore.clues import Field, Lookup, Numbers, Texts, Word
from proberlib.hunting.explore.needs import needed_flags, sets_of
from proberlib.hunting.explore.search import Fate, Search, Sent
from proberlib.hunting.plan.step import Step
from proberlib.hunting.plan.workload import PathWorkload
from proberlib.hunting.variety.request_shapes import PLAIN
from proberlib.hunting.variety.shape import Shape
from proberlib.traffic.request import Request


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http_x_api_key", [Lookup(Field.HEADER, "x-api-key")]),
        ("arg_page_size", [Lookup(Field.ARGUMENT, "page_size")]),
        ("/status.json", [Word("/status.json")]),
        ("open() failed", []),
        ("%V:%d", []),
    ],
)
def test_only_a_word_is_a_clue(text, expected):
    assert clues.of_literal(text) == expected


def test_what_the_module_saw_is_replaced_by_what_it_wanted():
    shape = Shape("", query="a=qzjx", below="kvwybg")
    assert Shape("", query="a=json", below="kvwybg") in guesses.for_texts(shape, "/", Texts("json", "QZJX"))
    # It read past the end of the path, into the rest of the request line.
    assert "kvw.html" in {one.below for one in guesses.for_texts(shape, "/", Texts("ybg?a", ".html"))}
    assert "a=qzjxfp" in {one.query for one in guesses.for_numbers(shape, "/", Numbers(4, 6, 8))}
    packed = Numbers(*(int.from_bytes(text, "little") for text in (b"qzjx", b"text")), 4)
    assert "a=text" in {one.query for one in guesses.for_numbers(shape, "/", packed)}


def test_the_users_own_path_is_never_changed():
    assert list(guesses.for_texts(Shape("", below="qzjx"), "/shop", Texts("/shop", "/admin"))) == []


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text(st.characters(max_codepoint=255), max_size=12), st.integers(0, 2**32 - 1))
def test_no_clue_makes_a_request_that_is_malformed_or_reframed(text, number):
    shape = Shape("", query="a=qzjx", below="kvwy", headers=(("bgfp", "mhud"),))
    made = [*guesses.as_a_name(shape, text), *guesses.as_a_value(shape, text)]
    made += guesses.as_a_name(shape, "Content-Length")
    for seen in ("qzjx", "kvwy", "bgfp", "mhud", "GET"):
        made += guesses.for_texts(shape, "/", Texts(seen, text))
    made += guesses.for_numbers(shape, "/", Numbers(4, number, 4))
    for one in filter(guesses.is_sendable, made):
        request = one.applied_to(Request(), Request(), {})
        Request.checked(request.path, request.method, request.headers)
        assert request.header("Content-Length") is None


class Module:
    """It asks for two arguments, and has one block for each and a third for both."""

    path = "/"

    def __init__(self):
        self.reached, self.sent = set(), []

    def send(self, shape, *, study=False, awaited=()):
        self.sent.append(shape)
        names = {text.partition("=")[0] for text in (shape.query or "").split("&")}
        blocks = {("m", number) for number, needs in enumerate(["", "a", "b", "ab"]) if names >= set(needs)}
        new, self.reached = sorted(blocks - self.reached), self.reached | blocks
        asked = [Lookup(Field.ARGUMENT, name) for name in "ab"] if study else []
        return Sent(Fate.ANSWERED, new, asked, 200, blocks >= set(awaited))


def test_the_search_keeps_only_what_is_new_and_then_stops():
    search = Search(Module(), 1000)
    search.run([PLAIN, Shape("head", "HEAD")])
    assert [kept.shape.query for kept in search.kept] == [None, "a=qzjx", "a=qzjx&b=kvwy"]
    assert search.budget > 900


def test_the_search_keeps_to_its_budget():
    module = Module()
    Search(module, 5).run([PLAIN])
    # The study of a request that is kept may be one more.
    assert len(module.sent) in (5, 6)


@pytest.mark.parametrize("needed", ["", "c", "ae"])
def test_a_step_is_narrowed_to_the_flags_that_its_bug_needs(needed):
    step = Step("explore", (PathWorkload.of_path("/"),), flags=tuple(Flag(name, "on", "location") for name in "abcde"))

    def goes_wrong(one):
        return frozenset(["fds"] if {flag.name for flag in one.flags} >= set(needed) else [])

    assert "".join(flag.name for flag in needed_flags(step, goes_wrong).flags) == needed
    assert needed_flags(step, lambda _: frozenset()) == step


@pytest.mark.parametrize("count", range(10))
def test_for_any_two_flags_a_set_has_the_first_on_and_not_the_second(count):
    names = "abcdefghi"[:count]
    sets = sets_of([Flag(name, "on", "location") for name in names])
    are_on = [{flag.name for flag in one if flag.value == "on"} for one in sets]
    assert all(any(a in on and b not in on for on in are_on) for a, b in permutations(names, 2))
    assert {str(flag) for one in sets for flag in one} == {f"{name} {v}" for name in names for v in ("on", "off")}
    assert len(sets) <= (8 if count <= 8 else 10)
