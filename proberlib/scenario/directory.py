"""Scenario folders: finding them, and what each holds."""

from __future__ import annotations

import glob
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from proberlib.errors import UsageError

BUNDLED = Path(__file__).with_name("bundled").resolve()
ALL_BUNDLED = "bundled"


@dataclass(frozen=True)
class Scenario:
    path: Path
    name: str

    @property
    def is_weekly(self) -> bool:
        return (self.path / "weekly").exists()

    def file(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None

    def driver(self) -> Path | None:
        return self.file("driver.sh") or self.file("driver.py")

    def rules(self) -> list[str]:
        return sorted(glob.glob(os.path.join(glob.escape(str(self.path)), "*.rule")))


def asserts_something(folder: Path) -> bool:
    scenario = Scenario(folder, folder.name)
    return bool(scenario.driver() or scenario.rules())


def _members(folder: Path) -> list[Path]:
    """The scenarios in a folder of them. One that has a conf but no checks counts, and will fail."""
    if asserts_something(folder):
        return []
    markers = ("nginx.conf", "env", "requires", "backend")
    members = []
    for child in _subfolders(folder):
        if asserts_something(child) or any((child / marker).is_file() for marker in markers):
            members.append(child)
    return members


def _subfolders(folder: Path) -> list[Path]:
    return [child for child in sorted(folder.iterdir()) if child.is_dir() and not child.name.startswith((".", "__"))]


def _locate(word: str) -> Path:
    if os.path.isdir(word):
        return Path(os.path.abspath(word))
    if word == ALL_BUNDLED:
        return BUNDLED
    names = [member.name for member in _members(BUNDLED)]
    if word in names:
        return BUNDLED / word
    if os.path.exists(word):
        raise UsageError(f"{word} is a file; name the scenario's folder")
    raise UsageError(f"no folder or bundled scenario named {word!r}; the bundled ones are {', '.join(names)}")


def discover(words: Sequence[str]) -> tuple[list[Scenario], bool]:
    """The scenarios in the order given, each with a name of its own, and whether they make a batch."""
    folders = [_locate(word) for word in words]
    paths = list(dict.fromkeys(path for folder in folders for path in _members(folder) or [folder]))
    taken: Counter[str] = Counter()
    scenarios = []
    for path in paths:
        name = path.name
        while name in taken:
            taken[path.name] += 1
            name = f"{path.name}-{taken[path.name]}"
        taken[name] += 1
        scenarios.append(Scenario(path, name))
    return scenarios, len(folders) > 1 or paths != folders


def passed_over(words: Sequence[str], found: Sequence[Scenario]) -> list[Path]:
    """Folders among the scenarios that are not one themselves, but hold some, which the user may expect to run."""
    taken = {scenario.path for scenario in found}
    others = [child for folder in map(_locate, words) if folder not in taken for child in _subfolders(folder)]
    return [child for child in others if child not in taken and set(filter(asserts_something, _members(child))) - taken]


def select(scenarios: Sequence[Scenario], lane: str, shard: tuple[int, int] | None) -> list[Scenario]:
    """The weekly lane holds everything. Shards are dealt in turn, so that neighbours spread over machines."""
    chosen = [scenario for scenario in scenarios if lane == "weekly" or not scenario.is_weekly]
    return chosen[shard[0] - 1 :: shard[1]] if shard else chosen
