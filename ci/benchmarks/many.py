"""What many locations, many servers and many blocks cost."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tests import support
from tests.conf import large

from .figure import Figure
from .runs import hunt
from .timing import seconds

BLOCKS, FILES, PLANTED = 300, 10, 170
LEAKING = 637
# A child's peak starts at the size of its parent, so a small Python of its own starts the hunt.
_PEAK = """\
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_ORDINARY = ('return 200 "ok";', "leak none;", "alias html/index.html;", "proxy_pass http://127.0.0.1:$server_port/;")


def _seconds_to_cover(conf: Path, places: int) -> float:
    """Of a default hunt. Raises unless it is clean, and has exercised that many places and missed none."""
    reports = []
    took = seconds(lambda: reports.append(hunt(conf, status=0)))
    reasons = [place.get("reason") for place in reports[0]["coverage"]]
    if reasons != [None] * places:
        raise RuntimeError(f"{conf} has {len(reasons)} places, and these were missed: {set(reasons)}")
    return took


def _ratio(name: str, larger: float, smaller: float, most: int) -> Figure:
    measured = f"{larger / smaller:.1f}x ({larger:.1f} s against {smaller:.1f} s)"
    return Figure(name, measured, f"at most {most}x", larger <= most * smaller)


def _conf_figures(folder: Path) -> Iterator[Figure]:
    """Each hunt is run once, since the largest take minutes."""

    def timed(write: Callable[[Path, int], Path], count: int) -> float:
        return _seconds_to_cover(write(folder / f"{write.__name__}-{count}", count), count)

    one, hundred, thousand = (timed(large.with_alike_locations, count) for count in (1, 100, 1000))
    yield _ratio("a conf with 100 locations, against one with 1", hundred, one, 5)
    yield _ratio("1,000 locations, against 100", thousand, hundred, 4)
    yield _ratio("10,000 locations, against 1,000", timed(large.with_alike_locations, 10_000), thousand, 10)

    few, many = (timed(large.with_mixed_locations, count) for count in (100, 1000))
    yield _ratio("1,000 prefix, exact, regex, nested, named and proxying locations, against 100", many, few, 4)
    few, many = (timed(large.with_servers, count) for count in (200, 2000))
    yield _ratio("2,000 servers, each in a file of its own, against 200", many, few, 10)

    conf, reports = large.with_alike_locations(folder / "leaking", 1000, leaking=LEAKING), []
    took = seconds(lambda: reports.append(hunt(conf, "--op", "get", status=1)))
    found = [(cause["stack"][0]["function"], cause["locations"]) for cause in reports[0]["causes"]]
    named = [(function, place["location"]) for function, places in found for place in places]
    is_right = named == [("leaky_lose_block", f"/p{LEAKING}/")]
    name = "`--op get` on 1,000 locations, with one planted leak found and named"
    yield Figure(name, f"{took:.0f} s" if is_right else "wrong", "the right location and function", is_right)


def _peak_of_one_block(folder: Path) -> Figure:
    """It loads no module, which would bring a compiler and valgrind in."""
    _suite(folder, [_ORDINARY[0]] * FILES)
    command = [sys.executable, "-S", "-c", _PEAK, support.SCRIPTS / "proberlib", "hunt", "t/0.t"]
    peak = int(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout) >> 10
    return Figure("the largest process in the hunt of a suite of one block", f"{peak} MB", "at most 60 MB", peak <= 60)


def _suite(folder: Path, configs: list[str]) -> None:
    (folder / "t").mkdir(parents=True)
    blocks = [
        f"=== TEST {n}\n--- config\nlocation /t {{ {c} }}\n--- request\nGET /t\n\n" for n, c in enumerate(configs)
    ]
    for number in range(FILES):
        share = blocks[number * len(blocks) // FILES : (number + 1) * len(blocks) // FILES]
        (folder / "t" / f"{number}.t").write_text(f"use Test::Nginx::Socket;\nrun_tests();\n__DATA__\n{''.join(share)}")


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from _conf_figures(folder)
        yield _peak_of_one_block(folder / "one")

        configs = [_ORDINARY[number % len(_ORDINARY)] for number in range(BLOCKS)]
        configs[PLANTED] = "leak malloc size=16;"
        _suite(folder / "plain", configs)
        reports = []
        # What valgrind adds to each block is a figure of the group `memcheck`.
        took = seconds(lambda: reports.append(hunt("t", "--op", "request", status=1, cwd=folder / "plain")))
        verdicts = [row["verdict"] for row in reports[0]["blocks"]]
        is_right = verdicts == ["leak" if number == PLANTED else "clean" for number in range(BLOCKS)]
        is_right &= [cause["stack"][0]["function"] for cause in reports[0]["causes"]] == ["leaky_lose_block"]
        name = f"`--op request` on {BLOCKS} blocks, with one planted leak found and named"
        yield Figure(name, f"{took:.0f} s" if is_right else "wrong", "within 60 s", is_right and took <= 60)

        _suite(folder / "sleepy", ["leak none delay=500;"] * FILES)
        every = seconds(lambda: hunt("t", status=0, cwd=folder / "sleepy"))
        alone = seconds(lambda: hunt("t/0.t", status=0, cwd=folder / "sleepy"))
        yield _ratio(f"{FILES} blocks that sleep 0.5 s a request, against one", every, alone, 3)
