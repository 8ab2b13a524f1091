"""What a large heap, of malloc's or of Lua's, adds to the time of a hunt."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tests import support

from .figure import Figure
from .hunt import TRIALS
from .runs import peak_megabytes

TABLES = "init_worker_by_lua_block { TABLES = {} for i = 1, %d do TABLES[i] = { i } end }"


class Cost(NamedTuple):
    seconds: float
    megabytes: int
    """The peak of proberlib's own process."""


def _cost(*flags: object, status: int, env: dict[str, str] | None = None) -> Cost:
    command = [support.SCRIPTS / "proberlib", "hunt", *map(str, flags)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env={**os.environ, **(env or {})}) as running:
        megabytes = peak_megabytes(running.pid)
    if running.returncode != status:
        raise RuntimeError(f"the hunt with {flags} ended with {running.returncode}")
    return Cost(time.perf_counter() - began, megabytes)


def _beside_blocks(location: str, status: int, count: int) -> Cost:
    flags = "--load", support.LEAKY, "--location", location, "--http", f"leaky_blocks {count};"
    return _cost(*flags, *TRIALS, status=status)


def _beside_tables(count: int) -> Cost:
    modules = [flag for module in support.LUA["load"] for flag in ("--load", module)]
    flags = "--location", "content_by_lua_block { ngx.say('ok') }", "--http", support.LUA["http"] + TABLES % count
    return _cost(*modules, *flags, "--op", "get", status=0, env=support.LUA["env"])


def _against_none(beside: Callable[[int], Cost], count: int) -> list[Cost]:
    """The median cost beside so many things, and beside none. They take turns three times."""
    rounds = [(beside(count), beside(0)) for _ in range(3)]
    return [sorted(costs)[1] for costs in zip(*rounds, strict=True)]


def _in_words(large: Cost, small: Cost) -> str:
    return f"{large.seconds / small.seconds:.1f}x ({large.seconds:.1f} s against {small.seconds:.1f} s)"


def figures() -> Iterator[Figure]:
    large, small = _against_none(_beside_tables, 300_000)
    name = "`--op get` beside 300,000 Lua tables, against none"
    yield Figure(name, _in_words(large, small), "at most 3x", large.seconds <= 3 * small.seconds)

    large, small = _against_none(partial(_beside_blocks, "leak malloc size=16;", 1), 5_000_000)
    name = "the trials on a leak beside 5 million live blocks, against a small heap's"
    is_met = large.seconds <= 5 * small.seconds and large.megabytes < 200
    yield Figure(name, f"{_in_words(large, small)}, in {large.megabytes} MB", "at most 5x, under 200 MB", is_met)

    large, small = _against_none(partial(_beside_blocks, "leak none;", 0), 5_000_000)
    measured = f"{_in_words(large, small)}, in {large.megabytes} MB"
    yield Figure("the same with no leak", measured, "under 200 MB", large.megabytes < 200)
