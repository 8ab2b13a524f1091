"""What `memcheck` adds to a default hunt, and to a block of a suite."""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tests import support
from tests.modules import FOLDER, compiled

from .figure import Figure
from .runs import medians

OTHER_DEFAULTS = "get,post,keepalive,abort,http2,timers,reload,variety,explore"
BLOCKS = 20


def _hunt(*words: object) -> Callable[[], Any]:
    return lambda: support.command("proberlib", "hunt", *words, check=True)


def figures() -> Iterator[Figure]:
    modules = {"valgrind": compiled("misuse", "-O2"), "ASan and valgrind": FOLDER / "misuse"}
    for tool, module in modules.items():
        words = "--load", module, "--location", "misuse none;"
        without, default = medians(_hunt(*words, "--op", OTHER_DEFAULTS), _hunt(*words), rounds=5)
        measured = f"{default / without:.2f}x ({default - without:.1f} s more)"
        name = f"a default hunt with `memcheck` under {tool}, against without, on {os.cpu_count()} cores"
        yield Figure(name, measured, "at most 3 s more", default - without <= 3)

    with tempfile.TemporaryDirectory() as folder:
        block = "=== TEST 1\n--- config\nlocation /t { misuse none; }\n--- request\nGET /t\n\n"
        (suite := Path(folder, "a.t")).write_text(f"use Test::Nginx::Socket;\nrun_tests();\n__DATA__\n{block * BLOCKS}")
        for tool, module in zip(("valgrind", "ASan"), modules.values(), strict=True):
            words = suite, "--load", module
            without, default = medians(_hunt(*words, "--op", "request"), _hunt(*words), rounds=3)
            measured = f"{default / without:.1f}x ({(default - without) / BLOCKS:.2f} s more a block)"
            yield Figure(f"a suite with `memcheck` under {tool}, against `--op request`", measured, "-", None)
