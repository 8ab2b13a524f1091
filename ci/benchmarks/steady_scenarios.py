"""No bundled scenario is ever red on a healthy server."""

import tempfile
from collections.abc import Iterator

from tests import support

from .figure import Figure
from .load import CORES, count_under_load


def _attempt(name: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        done = support.command("proberlib", "run", name, cwd=folder)
    return done.stdout + done.stderr if done.returncode or "# SKIP" in done.stdout else None


def figures() -> Iterator[Figure]:
    for name in sorted(folder.name for folder in (support.ROOT / "scenarios").iterdir() if folder.is_dir()):
        runs = 100 if name == "fd-starve" else 50
        green, load = count_under_load(_attempt, [name] * runs, spinners=CORES)
        yield Figure(f"`{name}` is green under load", f"{green} of {runs} ({load})", f"{runs} of {runs}", green == runs)
