import shutil

import pytest

from proberlib import tap
from tests import support

NAMES = ["a # TODO", r"a \# skip", "a # b", "a\\", "a\nok 9", "a\rok 9 \x1b[0m"]


@support.needs("prove")
@pytest.mark.parametrize("verbatim", [False, True])
def test_prove_finds_a_directive_where_one_was_meant_and_nowhere_else(tmp_path, verbatim):
    cases = [(name, todo) for todo in (None, "why # not") for name in NAMES]
    lines = [tap.result(False, n, name, todo=todo, verbatim=verbatim) for n, (name, todo) in enumerate(cases, 1)]
    lines += [*tap.comments("a\nnot ok 13\rnot ok 14"), tap.nested("Bail out! a child's"), tap.plan(len(cases))]
    (tmp_path / "a.t").write_text("\n".join(lines) + "\n")
    done = support.command(shutil.which("prove"), "--norc", "--exec", "cat", tmp_path / "a.t")
    assert "Tests: 12 Failed: 6)\n  Failed tests:  1-6\nFiles" in done.stdout, done


def test_a_rule_case_keeps_its_name_for_grep():
    assert tap.result(True, 1, "bug #12:\ta \\r", verbatim=True) == "ok 1 - bug #12:\ta \\r"


def test_the_further_lines_of_a_reason_are_comments():
    assert tap.bail_out("a\nok 1") == ["Bail out! a", "# ok 1"]
    assert tap.skip_all("a\nok 1") == ["1..0 # SKIP a", "# ok 1"]
