"""Narrows the flags of a step to those that its bug needs. It touches no server itself."""

from __future__ import annotations

from collections.abc import Callable

from proberlib.hunting.plan.step import Step


def needed_flags(step: Step, goes_wrong: Callable[[Step], frozenset[str]]) -> Step:
    """`goes_wrong` gives the gauges that a step moves. A mix is left as it is, since its parts get their own trials."""
    if step.is_mix or not step.flags or not (symptoms := goes_wrong(step)):
        return step
    # All of them are left out first, then each half, and so on down to each one.
    size = len(step.flags)
    while size and step.flags:
        start = 0
        while start < len(step.flags):
            fewer = step._replace(flags=step.flags[:start] + step.flags[start + size :])
            if fewer.flags and goes_wrong(fewer) >= symptoms:
                step = fewer
            else:
                start += size
        size = 0 if size == 1 else (size + 1) // 2
    bare = step._replace(flags=())
    return bare if len(step.flags) == 1 and goes_wrong(bare) >= symptoms else step
