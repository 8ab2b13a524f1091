"""What counting lines costs, and what `explore` adds to a hunt."""

from collections.abc import Callable, Iterator
from typing import Any

from tests import support
from tests.modules import compiled

from .figure import Figure
from .runs import medians

TRIALS = "get,post,keepalive,abort,reload,variety"


def _hunt(*flags: str) -> Callable[[], Any]:
    words = ["hunt", "--load", compiled("gates", "-O2"), "--location", "gates 0;", *flags]
    return lambda: support.command("proberlib", *words, check=True)


def figures() -> Iterator[Figure]:
    uncounted, counted, explored = medians(
        _hunt("--op", TRIALS, "--no-trace"), _hunt("--op", TRIALS), _hunt("--op", f"{TRIALS},explore"), rounds=7
    )
    measured = f"{counted / uncounted:.2f}x ({counted:.1f} s against {uncounted:.1f} s)"
    yield Figure(
        "the trials while lines are counted, against `--no-trace`", measured, "at most 1.2x", counted <= 1.2 * uncounted
    )
    measured = f"{explored / counted:.2f}x ({explored - counted:.1f} s more)"
    name = "with `explore` on a module that uses up its requests and sets of flags, against without"
    yield Figure(name, measured, "at most 3 s more", explored - counted <= 3)
