import pytest

import proberlib


def test_a_failed_check_is_not_ok_and_the_rest_still_run(capsys):
    with pytest.raises(SystemExit, match="1"), proberlib.Tap(3) as tap:
        with tap.check("first # TODO\nok 9"):
            raise AssertionError("one\ntwo")
        with tap.check("second") as note:
            note(42)
        tap.skip("third", "why")
    assert capsys.readouterr().out.splitlines() == [
        "1..3",
        "not ok 1 - first \\# TODO ok 9",
        "#   one",
        "#   two",
        "ok 2 - second",
        "#   42",
        "ok 3 - third # SKIP why",
    ]


def test_running_fewer_checks_than_planned_fails(capsys):
    with pytest.raises(SystemExit, match="1"), proberlib.Tap(2) as tap, tap.check("only"):
        pass
    assert "planned 2 checks but ran 1" in capsys.readouterr().out


def test_a_failure_outside_any_check_bails_out(capsys):
    with pytest.raises(SystemExit, match="1"), proberlib.Tap(1):
        raise proberlib.ProberError("no server")
    assert capsys.readouterr().out.endswith("Bail out! no server\n")
