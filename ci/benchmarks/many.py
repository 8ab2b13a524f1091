"""What many locations and many blocks cost."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from .figure import Figure
from .runs import hunt, medians
from .timing import seconds

BLOCKS, FILES, PLANTED = 300, 10, 170
_ORDINARY = ('return 200 "ok";', "leak none;", "alias html/index.html;", "proxy_pass http://127.0.0.1:$server_port/;")


def _conf(folder: Path, count: int) -> Path:
    locations = " ".join(f"location /p{number}/ {{ leak none; }}" for number in range(count))
    (path := folder / f"{count}.conf").write_text(f"events {{}} http {{ server {{ listen 80; {locations} }} }}")
    return path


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
        confs = [_conf(folder, count) for count in (1, 100)]
        one, hundred = medians(*(lambda conf=conf: hunt(conf, status=0) for conf in confs), rounds=3)
        measured = f"{hundred / one:.1f}x ({hundred:.1f} s against {one:.1f} s)"
        yield Figure("a conf with 100 locations, against one with 1", measured, "at most 5x", hundred <= 5 * one)

        configs = [_ORDINARY[number % len(_ORDINARY)] for number in range(BLOCKS)]
        configs[PLANTED] = "leak malloc size=16;"
        _suite(folder / "plain", configs)
        reports = []
        took = seconds(lambda: reports.append(hunt("t", status=1, cwd=folder / "plain")))
        verdicts = [row["verdict"] for row in reports[0]["blocks"]]
        is_right = verdicts == ["leak" if number == PLANTED else "clean" for number in range(BLOCKS)]
        is_right &= [cause["stack"][0]["function"] for cause in reports[0]["causes"]] == ["leaky_lose_block"]
        name = f"{BLOCKS} blocks, with one planted leak found and named"
        yield Figure(name, f"{took:.0f} s" if is_right else "wrong", "within 60 s", is_right and took <= 60)

        _suite(folder / "sleepy", ["leak none delay=500;"] * FILES)
        every = seconds(lambda: hunt("t", status=0, cwd=folder / "sleepy"))
        alone = seconds(lambda: hunt("t/0.t", status=0, cwd=folder / "sleepy"))
        measured = f"{every / alone:.1f}x ({every:.1f} s against {alone:.1f} s)"
        yield Figure(
            f"{FILES} blocks that sleep 0.5 s a request, against one", measured, "at most 3x", every <= 3 * alone
        )
