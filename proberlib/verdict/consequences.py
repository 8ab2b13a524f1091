"""Makes one cause of a misuse of memory and all that follows from it.

One mistake, such as an allocation that is a byte too short, shows at every line that uses the memory, and may crash a
worker in some other trial. Sightings form one cause if they tell of the same thing. So each sighting that only follows
from a mistake is rewritten here to tell of that mistake.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from proberlib.trace.stack import Halt
from proberlib.verdict.causes import Sighting, identity
from proberlib.verdict.findings import Kind
from proberlib.verdict.observations import Observation, Run


def traced_back(run: Run) -> Run:
    observations = [*run.observations, *(seen for block in run.blocks for seen in block.observations)]
    misuses = _misuses(observations)
    if not misuses:
        return run
    roots = _roots(misuses)
    blocks = [replace(block, observations=_rewritten(block.observations, roots)) for block in run.blocks]
    return replace(run, observations=_rewritten(run.observations, roots), blocks=blocks)


def _misuses(observations: Sequence[Observation]) -> list[Sighting]:
    """One that needs a call to fail is told from others by that call."""
    sightings = (sighting for seen in observations for sighting in seen.sightings)
    return [sighting for sighting in sightings if sighting.kind is Kind.MEMORY and not sighting.failure.stack]


def _ties(misuse: Sighting) -> set[object]:
    """Two misuses are one bug if they are at one line, or concern memory that one line of a module took."""
    assert isinstance(misuse.what, Halt)
    ties: set[object] = {misuse.signature}
    allocated = misuse.what.allocated
    if allocated and allocated[0].object_kind == "module":
        ties.add(identity(allocated[:1]))
    return ties


def _is_after_the_fact(misuse: Sighting) -> bool:
    assert isinstance(misuse.what, Halt)
    return misuse.what.mistake in ((), misuse.what.allocated, misuse.what.freed)


def _roots(misuses: Sequence[Sighting]) -> dict[object, Sighting]:
    """For each signature, the first sighting of its bug that caught the module in the act, or else the very first."""
    bugs: list[tuple[Sighting, set[object]]] = []
    for misuse in sorted(misuses, key=_is_after_the_fact):
        ties = _ties(misuse)
        tied = [bug for bug in bugs if not ties.isdisjoint(bug[1])]
        if not tied:
            bugs.append((misuse, ties))
            continue
        tied[0][1].update(ties, *(others for _, others in tied))
        bugs = [bug for bug in bugs if bug not in tied[1:]]
    return {tie: first for first, ties in bugs for tie in ties}


def _rewritten(observations: Sequence[Observation], roots: dict[object, Sighting]) -> list[Observation]:
    """A misuse lists, beside its own findings, those of other trials that it accounts for."""
    misuses = _misuses(observations)
    accounted = [(finding, roots[misuse.signature]) for misuse in misuses for finding in misuse.findings]
    # A worker that died in the same place in yet another trial died of the same.
    roots = dict(roots)
    for seen in observations:
        for sighting in seen.sightings:
            for finding, root in accounted:
                if finding in sighting.findings:
                    roots.setdefault(sighting.signature, root)

    rewritten = []
    for seen in observations:
        sightings = []
        for sighting in seen.sightings:
            own = [finding for finding in sighting.findings if finding in seen.findings]
            if sighting.signature in roots:
                sighting = roots[sighting.signature]._replace(findings=own)
            sightings.append(sighting)
        # The tracer does not always bring a crash about again, and such a finding has no sighting yet.
        for finding, root in accounted:
            if finding in seen.findings and not any(finding in sighting.findings for sighting in sightings):
                sightings.append(root._replace(findings=[finding]))
        rewritten.append(replace(seen, sightings=sightings))
    return rewritten
