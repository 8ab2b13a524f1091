"""What the detectors add to a default hunt of a module that they must watch."""

from collections.abc import Iterator
from functools import partial

from tests import support

from .figure import Figure
from .runs import medians


def figures() -> Iterator[Figure]:
    words = "proberlib", "hunt", "--load", support.LEAKY, "--location", "leak none;"
    hunt = partial(support.command, *words, check=True)
    without, default = medians(partial(hunt, "--ignore", "missing_locks,blocking_calls"), hunt, rounds=5)
    measured = f"{default / without:.2f}x ({default - without:.1f} s more)"
    yield Figure("a default hunt with the detectors, against without", measured, "-", None)
