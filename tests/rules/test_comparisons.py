import pytest

from proberlib.errors import UsageError
from proberlib.probe import document
from proberlib.rules.arguments import comparison
from proberlib.rules.comparisons import probe_failure

WORKER = document.parse(
    b'{"pid":7,"flavor":"nginx","fds":-1,"own":-1,"list":[1],"none":null,"huge":1%s,'
    b'"pool":{"cycle_used":1234567},"zone":{"present":false,"name":"5","pid":8}}' % (b"0" * 400)
)


def judged(line):
    return probe_failure(WORKER, comparison(line.encode()))


@pytest.mark.parametrize(
    "line",
    [
        *("pid == 7", 'pid == "7"', "pid == 7.0", "pid < 1e1", "pid >= 7", "pid != -7", "huge > 1e300"),
        *("flavor == nginx", "flavor ~ gin", 'flavor != ""', "zone.name == 5", "zone.present != true"),
        *("cycle_used > 0", "own <= 100", "fds == -1", "fds >= -1", "fds < 0"),
    ],
)
def test_holds(line):
    assert judged(line) is None


@pytest.mark.parametrize(
    ("line", "failure"),
    [
        ("pool.cycle_used <= 1000000", "pool.cycle_used: have 1.23457e+06, want <= 1000000"),
        ("flavor ~ angie", 'flavor: have "nginx", want ~ "angie"'),
        ("zone.present == true", "zone.present: have false, want == true"),
        ("fds != -1", "fds: have -1, want != -1"),
        ("fds >= 0", "fds: have -1, want >= 0"),
        ("fds <= 100", "fds: unavailable: the worker's probe gave -1"),
        ("fds != 5", "fds: unavailable"),
        ("timers == -1", "timers: unavailable"),
        ("fsd != 1", "did you mean fds?"),
        ("zone != 1", "no such gauge"),
        ("list != 1", "an array"),
        ("none != 1", "null"),
        ("flavor > a", "it is a string"),
        ("zone.present == 0", "it is a boolean"),
        ("zone.present <= false", "it is a boolean"),
        *((f"pid != {value}", "not a JSON number") for value in ("+1", "01", ".5", "0x1", "nan", "1 # a")),
        ("pid ~ seven", "not a JSON number"),
    ],
)
def test_fails(line, failure):
    assert failure in judged(line)


def test_contains_between_numbers_ends_the_run():
    with pytest.raises(UsageError):
        judged("pid ~ 7")
