"""What line coverage adds to the verdict."""

from dataclasses import replace

import pytest

from proberlib.trace.code_map import CodeUnit, Function, SourceFile
from proberlib.verdict.code import ModuleCode, lack_of_coverage, lack_of_requests

FILE = SourceFile("a.c", "/src/a.c")
HALF = ModuleCode("a.so", True, lines={FILE: {1: True, 2: False}}, has_served=True)
STRIPPED = ModuleCode("b.so", True, CodeUnit.FUNCTIONS, functions={Function("0x10", 8): False})
UNKNOWN = ModuleCode("c.so", True, unknown="ptrace is refused")


@pytest.mark.parametrize(
    ("code", "least", "lacks"),
    [
        ([HALF], 50, []),
        ([HALF], 50.1, ["only 50% of a.so (1 of 2 lines) ran, where --min-coverage asks for 50.1%"]),
        ([HALF, STRIPPED], 50, []),
        ([STRIPPED], 1, ["only 0% of b.so (0 of 1 functions) ran, where --min-coverage asks for 1%"]),
        ([HALF, UNKNOWN], 1, ["--min-coverage cannot be checked for c.so: ptrace is refused"]),
        ([replace(HALF, is_users_own=False), STRIPPED], 1, ["only 0% of b.so (0 of 1 functions) ran"]),
        ([replace(HALF, is_users_own=False)], 60, ["only 50% of a.so"]),
        ([], 1, ["--min-coverage needs a module"]),
    ],
)
def test_min_coverage(code, least, lacks):
    found = lack_of_coverage(code, least)
    assert [text[: len(start)] for text, start in zip(found, lacks, strict=True)] == lacks


@pytest.mark.parametrize(
    ("code", "is_lacking"),
    [
        ([STRIPPED], True),
        ([STRIPPED, HALF], False),
        ([STRIPPED, UNKNOWN], False),
        ([STRIPPED, replace(HALF, is_users_own=False)], True),
        ([replace(STRIPPED, is_users_own=False)], False),
    ],
)
def test_one_of_the_users_modules_must_have_served(code, is_lacking):
    assert (lack_of_requests(code) is not None) == is_lacking


def test_a_share_is_rounded_down():
    assert replace(HALF, lines={FILE: {number: number > 0 for number in range(1000)}}).share.percent == 99
