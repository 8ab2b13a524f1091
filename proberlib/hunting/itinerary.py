"""Which steps a campaign takes, in which process, and which of them its passes go over."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

from proberlib.hunting.operations import catalogue
from proberlib.hunting.options import HuntOptions
from proberlib.hunting.plan import mixes, thinning
from proberlib.hunting.plan.discovery import Discovered
from proberlib.hunting.plan.step import ServerKind, Step
from proberlib.hunting.plan.workload import Workload
from proberlib.hunting.variety import plan as variety
from proberlib.server import hunted
from proberlib.server.spec import ServerSpec
from proberlib.verdict.observations import NotRun

# The server of each share takes the memory of the whole conf.
_MOST_SHARES_BY_DEFAULT = 4
# In another process, such a path leads to another file.
_OUR_DESCRIPTORS = ("/dev/stdin", "/dev/fd/", "/proc/self/")


class Itinerary:
    """`named` are the operations that the user asked for, if any."""

    def __init__(self, spec: ServerSpec, discovered: Discovered, named: Collection[str], options: HuntOptions) -> None:
        self._spec = spec
        self._discovered = discovered
        self._options = options
        plain = self._plain_steps(named, discovered.workloads)
        shaped, self.left_out = self._shaped_steps(named)
        self.operations = {step.operation for step in (*plain, *shaped)}

        self.shares: list[list[Step]] = []
        """The steps of each assistant process. See `shares.py`."""
        of_the_server = [step for step in plain if step.is_of_server]
        if len(of_the_server) < len(plain):
            for workloads in self._divided():
                own = [step for step in self._plain_steps(named, workloads) if not step.is_of_server]
                self.shares.append([*own, *of_the_server])
        self.steps = shaped if self.shares else [*plain, *shaped]
        """Those that this process takes, once the shares are done."""

        if not named:
            self.for_passes = thinning.thinned([*plain, *shaped])
        elif set(catalogue.choose(named)) == {"memcheck", "request"} and "request" not in named:
            # With no other operation, the pass goes over all that a default hunt would.
            default = [*self._plain_steps((), discovered.workloads), *self._shaped_steps(())[0]]
            self.for_passes = thinning.Thinned(default)
        else:
            self.for_passes = thinning.Thinned([*plain, *shaped])

    def _plain_steps(self, named: Collection[str], workloads: Sequence[Workload]) -> list[Step]:
        """All but those of `variety`."""
        steps = mixes.plan(named, workloads, self._discovered.width)
        if not self._discovered.passes_to_itself:
            return steps
        # Only the fake upstream can misbehave, so it takes the place of each server that another one passes to.
        unchained = [step._replace(server=ServerKind.UNCHAINED) for step in steps if step.operation == "upstream"]
        return [*(step for step in steps if step.operation != "upstream"), *unchained]

    def _shaped_steps(self, named: Collection[str]) -> tuple[list[Step], list[NotRun]]:
        """Those of `variety`, and the shapes that they leave out."""
        if "variety" not in catalogue.choose(named):
            return [], []
        can_seal = not hunted.why_unfit_for_changes(hunted.for_changing_shapes(self._spec))
        return variety.steps_for(self._discovered.workloads, self._options.shape, can_seal=can_seal)

    def _divided(self) -> list[Sequence[Workload]]:
        """Each share has enough locations to fill a mix. Empty if the hunt is not to be divided."""
        workloads = self._discovered.workloads
        jobs = self._options.jobs or min(len(os.sched_getaffinity(0)), _MOST_SHARES_BY_DEFAULT)
        count = min(jobs, len(workloads) // mixes.WIDEST)
        if count < 2 or not (self._spec.is_real_conf and hunted.can_have_company(self._spec)):
            return []
        if str(self._spec.conf_file).startswith(_OUR_DESCRIPTORS):
            return []
        return mixes.in_pieces(workloads, count)
