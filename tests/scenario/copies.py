"""Faulty copies of the bundled scenarios. They mostly wait, so one batch runs them side by side."""

import shlex
import shutil
from dataclasses import dataclass, field
from typing import NamedTuple

from tests import support, warm


@dataclass
class Copy:
    scenario: str
    variables: dict = field(default_factory=dict)
    """Its `env` exports these, such as PROBER_LOCATION."""
    edit: tuple | None = None
    """A file, a text in it, and what replaces that text."""


class Ending(NamedTuple):
    status: str
    log: str

    @property
    def red(self):
        """The numbers of the failed test lines."""
        return [int(line.split()[2]) for line in self.log.splitlines() if line.startswith("not ok")]


def _write(copy, folder):
    shutil.copytree(support.ROOT / "scenarios" / copy.scenario, folder)
    with (folder / "env").open("a") as env:
        for name, value in copy.variables.items():
            env.write(f"\nexport {name}={shlex.quote(value)}\n")
    if copy.edit:
        file, old, new = copy.edit
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new))


def run_together(folder, copies):
    """Runs a dict of copies with the leaky module loaded, and gives the `Ending` of each under the same key."""
    folders = [folder / str(number) for number in range(len(copies))]
    for copy, its_folder in zip(copies.values(), folders, strict=True):
        _write(copy, its_folder)
    done = warm.proberlib("run", *folders, "--jobs", "4", "--nginx", support.NGINX, "--load", support.LEAKY, cwd=folder)
    batch = support.Run(done.returncode, done.stdout, done.stderr, folder / "prober.out")
    assert batch.returncode == 1, batch
    endings = [Ending(one["status"], (batch.output / one["log"]).read_text()) for one in batch.outcomes["outcomes"]]
    return dict(zip(copies, endings, strict=True))
