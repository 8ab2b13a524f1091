"""Confinement adds little to a boot."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

from proberlib.process.confinement import Confinement
from proberlib.server.boot import boot
from proberlib.server.spec import ServerSpec
from proberlib.settings import Settings

from .figure import Figure
from .timing import seconds

PAIRS = 60


def _boot_seconds(spec: ServerSpec) -> float:
    return seconds(lambda: boot(spec).close())


def figures() -> Iterator[Figure]:
    plain = ServerSpec.from_settings(Settings.from_environment())
    confined = replace(plain, confinement=Confinement())
    # In pairs, so that the machine's load weighs on both alike.
    pairs = [(_boot_seconds(confined), _boot_seconds(plain)) for _ in range(PAIRS)]
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    added = statistics.median(ours - theirs for ours, theirs in pairs)
    measured = f"{ratio:.2f}x ({added * 1000:.0f} ms more)"
    yield Figure("booting and stopping a confined server, against a plain one", measured, "at most 1.5x", ratio <= 1.5)
