"""Compares what the tracer saw pile up with what the gauges saw grow. It touches no server, file or clock."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from proberlib.hunting.schedule import QUIET_OPS
from proberlib.trace.growth import Accumulation
from proberlib.verdict.findings import Finding

# Beside a leak of large blocks, one of this many bytes must still be noticed.
_COARSEST = 8


@dataclass(frozen=True)
class Accounts:
    findings: Sequence[Finding]
    ledgers: Sequence[Collection[str]]
    """For each ledger, the gauges that its takings move."""
    fewest_ops: int
    """Enough if the rates agree exactly."""
    quiet_ops: int
    """As many as a clean verdict takes."""
    most_ops: int

    def explained_by(self, growths: Sequence[Accumulation]) -> list[Finding]:
        """The findings that these growths, which are all of one process, are a cause of."""
        moved = {gauge for growth in growths for gauge in growth.moves}
        of_process = [finding for finding in self.findings if finding.process == process_of(growths[0])]
        if direct := [finding for finding in of_process if finding.gauge in moved]:
            return direct
        # A trial leaves out a gauge that seems the effect of another, so a leak may move none of those that it found.
        akin = {gauge for gauges in self.ledgers if moved.intersection(gauges) for gauge in gauges}
        return [finding for finding in of_process if finding.gauge in akin]

    def unexplained_rate(self, finding: Finding, growths: Sequence[Accumulation]) -> float:
        """The part of the finding's rate that the growths do not show. Negative if they show more."""
        return finding.per_op - sum(_rate(growth, finding) for growth in _moving(finding, growths))

    def add_up(self, finding: Finding, growths: Sequence[Accumulation]) -> bool:
        """Whether the rates leave no room for another leak that a hunt could convict."""
        moving = _moving(finding, growths)
        if not moving:
            return False
        # A leak on every Nth operation may fall once more or less within the trial's window.
        slack = sum(_rate(growth, finding) * ((growth.period or 1) - 1) for growth in moving)
        # One more taking in `quiet_ops` operations is too rare for a hunt to convict.
        smallest = min(growth.takings[0].moves.get(finding.gauge, 0) for growth in moving)
        slack += 0.5 + min(smallest, _COARSEST) * finding.ops / max(self.quiet_ops, QUIET_OPS)
        return abs(self.unexplained_rate(finding, growths)) * finding.ops <= slack

    def is_exact(self, finding: Finding, growths: Sequence[Accumulation]) -> bool:
        """Only a growth that repeats itself has a rate that is known exactly."""
        return all(growth.period for growth in _moving(finding, growths)) and self.add_up(finding, growths)

    def ops_needed(self, growths: Sequence[Accumulation]) -> int:
        """How far the search must go, by what it has seen until now."""
        needed = self.fewest_ops
        for finding in self.findings:
            if not self.is_exact(finding, growths):
                # With rates that are near, look as far as a clean verdict does. Otherwise a cache may yet fill.
                is_near = abs(self.unexplained_rate(finding, growths)) < finding.per_op / 2
                needed = max(needed, self.quiet_ops if is_near else self.most_ops)
        return needed

    def show_too_much(self, growths: Sequence[Accumulation]) -> bool:
        return any(self.unexplained_rate(finding, growths) < -finding.per_op / 4 for finding in self.findings)

    def convincing(self, growths: Sequence[Accumulation]) -> list[Accumulation]:
        """Two survivors could be a coincidence, unless their rate is the gauge's or there is nothing better."""
        if all(self.is_exact(finding, growths) for finding in self.findings):
            return list(growths)
        return [growth for growth in growths if growth.occasions > 2] or list(growths)


def process_of(growth: Accumulation) -> str:
    return "master" if growth.origin.in_master else "worker"


def _moving(finding: Finding, growths: Sequence[Accumulation]) -> list[Accumulation]:
    return [growth for growth in growths if growth.moves[finding.gauge] and process_of(growth) == finding.process]


def _rate(growth: Accumulation, finding: Finding) -> float:
    return growth.moves[finding.gauge] / growth.ops
