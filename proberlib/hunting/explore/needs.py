"""Which sets of flags to try, and which of its flags a bug needs. It touches no server itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from proberlib.conf.flags import Flag
from proberlib.hunting.plan.step import Step

_VALUES = ("on", "off")
_FEW = 3


def sets_of(flags: Sequence[Flag]) -> list[tuple[Flag, ...]]:
    """One flag may overrule another, so for any two there is a set in which only the first is on."""
    sets = [tuple(flag._replace(value=value) for flag in flags) for value in _VALUES]
    if len(flags) <= _FEW:
        # Each goes alone first, so that what it reaches is put down to it.
        sets[:0] = [(flag._replace(value=value),) for value in _VALUES for flag in flags]
    else:
        for bit in range((len(flags) - 1).bit_length()):
            for values in _VALUES, _VALUES[::-1]:
                sets.append(tuple(flag._replace(value=values[n >> bit & 1]) for n, flag in enumerate(flags)))
    return [one for one in dict.fromkeys(sets) if one]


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
