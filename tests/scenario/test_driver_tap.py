import pytest

from proberlib.scenario.driver_tap import NO_REASON, DriverTap

NESTED = "# prober: 1..2|# prober: ok 1 - a|# prober: # a note|# prober: not ok 2 # TODO"


def read(text):
    """Gives the same answer however the pipe cuts the text."""
    data, whole, bytewise = text.replace("|", "\n").encode() + b"\n", DriverTap(), DriverTap()
    whole.feed(data)
    for index in range(len(data)):
        bytewise.feed(data[index : index + 1])
    assert vars(whole) == vars(bytewise)
    return whole


@pytest.mark.parametrize(
    "text",
    [
        "1..2|ok 1|ok 2",
        "ok 1|ok 2|1..2",
        "ok",
        "TAP version 13\r|1..1 # one\r|ok 1 - a\r",
        "1..1|ok 1|1..2|ok 1|ok 2",
        "1..1|    1..3|    not ok 1|    Bail out!|# not ok 2|child: not ok 3|ok 1",
        "1..2|not ok 1 # TODO later|not ok 2 #todo",
        "1..1|not okay|1..9 bottles|ok 1",
        "ok 1|1..0 # SKIP a child's|1..1",
        "    ok 1",
        "1..3|ok 1|ok 3|ok 2",
        "1..4|ok|ok|ok 3a|ok 3b",
        "1..3|ok 1|1..2|ok 1|ok 2|ok 2|ok 3",
        "1..2|1..1|ok 1|ok 1|ok 2",
        "1..2|ok 1|1..2|ok 1|1..1|ok 1|ok 2|ok 2",
        "ok 1|ok 2|1..2|ok 1|1..1",
        "1..1|ok 1|ok 1|1..1",
        "1..2|ok 1|ok 1|1..1|ok 2",
        "ok 1|ok 1|1..1|ok 2|1..2",
        "1..1|ok 1|1..1|ok 1|1..1|ok 1",
        "1..1|ok 5",
        f"1..1|{NESTED}",
        f"1..2|ok 1|{NESTED}",
        f"1..1|ok 1|{NESTED}",
        f"1..4|ok 1|{NESTED}|{NESTED}|ok 4",
        "1..1|# prober: 1..1|# prober: not ok 1|ok 1 - it failed, as it should",
    ],
)
def test_loose_tap_is_a_pass(text):
    tap = read(text)
    assert (tap.failure, tap.skip_reason, tap.doubts, tap.looks_green, tap.bailed_out) == (None, None, [], True, False)


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        ("1..3|ok 1", "ran 1 of the 3 tests that it planned"),
        ("ok 1|1..2", "ran 1 of the 2 tests that it planned"),
        ("1..1", "ran 0 of the 1 tests that it planned"),
        ("1..2|ok 1|    ok 2|okay", "ran 1 of the 2 tests that it planned"),
        ("1..2|ok 1|1..1|ok 1", "ran 2 of the 3 tests that it planned"),
        ("1..2|ok 1|ok 1", "printed test number 1 twice"),
        ("1..2|ok 1|ok 2|ok 2 - again", "printed test number 2 twice"),
        ("1..2|ok 1: a|ok 1- b", "printed test number 1 twice"),
        ("1..1|ok 1|ok 1", "printed test number 1 twice"),
        ("ok 1|ok 1", "printed test number 1 twice"),
        ("ok 1|1..1|ok 1|ok 1", "printed test number 1 twice"),
        ("ok 1|ok 2|ok 2|1..3", "printed test number 2 twice"),
        ("ok 1|not ok 1 # TODO|1..2", "printed test number 1 twice"),
        ("1..1|ok 1|1..2|ok 1|ok 1", "printed test number 1 twice"),
        ("1..2|ok 1|1..1|ok 1|ok 1", "printed test number 1 twice"),
        ("1..2|ok 1|1..0|ok 1", "printed test number 1 twice"),
        ("1..2|ok 1|not ok 1", "printed `not ok 1`"),
        (f"1..3|ok 1|{NESTED}", "ran 2 of the 3 tests that it planned"),
        (f"1..3|ok 1|{NESTED}|ok 2", "ran 2 of the 3 tests that it planned"),
        (f"1..3|ok|{NESTED}|ok", "ran 2 of the 3 tests that it planned"),
        ("1..2|ok 1|# prober: 1..2|# prober: ok 1|# prober: okay", "ran 1 of the 2 tests that it planned"),
        ("1..2|ok 1|# prober: 1..1|# prober: not ok 1", "ran 1 of the 2 tests that it planned"),
        ("1..2|ok 1|# prober: ok 1|# prober: 1..0", "ran 1 of the 2 tests that it planned"),
        ("1..3|not ok 1 - a|not ok 2|Bail out!", "printed `not ok 1 - a`"),
        (r"not ok 1 - a \# TODO", r"printed `not ok 1 - a \# TODO`"),
        ("not ok 1 # SKIP", "printed `not ok 1 # SKIP`"),
        ("1..0 # SKIP|Bail out! no server\r|not ok", "printed `Bail out! no server`"),
        ("not ok " + "x" * 999, f"printed `not ok {'x' * 193}`"),
    ],
)
def test_tap_that_is_no_pass(text, failure):
    tap = read(text)
    assert (tap.failure, tap.looks_green, tap.bailed_out) == (failure, False, "Bail" in text)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("1..0 # SKIP no redis", "no redis"),
        ("1..0 # Skipped: no redis\r", "no redis"),
        ("TAP version 13|# looking|1..0 #skip no redis", "no redis"),
        ("1..0 # no redis", "no redis"),
        ("1..0 # Skipped", NO_REASON),
        ("1..0", NO_REASON),
        ("    1..0 # SKIP a child's", None),
        ("1..1|1..0 # SKIP a child's", None),
    ],
)
def test_each_spelling_of_a_skip(text, reason):
    assert read(text).skip_reason == reason


def test_skipped_checks_are_listed_up_to_a_limit():
    text = r"ok 1 # SKIP a|  ok 2 #skipped: b|ok 3 # skip|ok 4 \# SKIP c|not ok 5 # SKIP d|ok 6 # TODO e"
    assert read(text).skipped_checks == ["a", "b", NO_REASON]
    assert len(read("ok # skip|" * 1001).skipped_checks) == 1000


def test_an_odd_pass_is_only_doubted():
    silent, miscounted = read("# nothing"), read("1..1|ok|ok")
    assert (silent.failure, silent.looks_green, miscounted.failure) == (None, False, None)
    assert silent.doubts == ["the driver exited 0 without printing a test line"]
    assert miscounted.doubts == ["the driver planned 1 tests but ran 2"]


def test_a_driver_with_no_plan_may_run_a_child():
    tap = read("ok 1|1..2|ok 1|ok 2|ok 2")
    assert (tap.failure, tap.doubts) == (None, ["the driver planned 2 tests but ran 4"])


def test_test_numbers_are_kept_only_up_to_a_limit():
    assert read("ok 100000|ok 100000").failure == "printed test number 100000 twice"
    assert read("ok 100001|ok 100001").failure is None
    tap = DriverTap()
    tap.feed(b"1..100001\n" + b"# prober: 1..1\n# prober: ok\n" * 100_001)
    assert tap.failure == "ran 100000 of the 100001 tests that it planned"


def test_an_endless_line_is_not_kept():
    tap = DriverTap()
    for data in b"ok # skip ", *[b"x" * 50_000] * 4, b"\n":
        tap.feed(data)
    assert len(tap.skipped_checks[0]) == 65536 - len("ok # skip ")
