"""Who points at whom, and the spreading of owners along those links. It touches no process."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from proberlib.accounting.pages import Numbers
from proberlib.probe.checkpoints import checkpoint

Owners = NDArray[np.uint16]
"""One number for each node. 0 stands for none yet."""

_STEP = 1 << 15
# With so few nodes at a time, as along a linked list, a plain loop is faster than numpy.
_FEW = 64
# In a stored target, this bit marks a doubtful link.
_DOUBTFUL = 1 << 31


class Links:
    """For each node, a stretch of one long list of targets. Only the parts that are filled take memory."""

    def __init__(self, nodes: int, most: int) -> None:
        self._first = np.zeros(nodes, np.uint32)
        self._counts = np.zeros(nodes, np.uint32)
        self._targets = np.empty(most, np.uint32)
        self._length = self._sources = 0
        self._has_doubtful = np.zeros(nodes, np.bool_)

    @property
    def bytes_taken(self) -> int:
        return 4 * self._length + 8 * self._sources

    def add(self, sources: Numbers, targets: Numbers, is_doubtful: NDArray[np.bool_] | None = None) -> None:
        """The sources must be in order, also from one call to the next. A doubtful link is not followed at first."""
        if is_doubtful is not None:
            self._has_doubtful[sources[is_doubtful]] = True
            targets = np.where(is_doubtful, targets | _DOUBTFUL, targets)
        is_new = sources != targets
        is_new[1:] &= (sources[1:] != sources[:-1]) | (targets[1:] != targets[:-1])
        sources, targets = sources[is_new], targets[is_new]
        firsts = np.flatnonzero(np.diff(sources, prepend=-1))
        nodes = sources[firsts]
        is_first_call = self._counts[nodes] == 0
        self._first[nodes[is_first_call]] = self._length + firsts[is_first_call]
        self._counts[nodes] += np.diff(firsts, append=len(sources)).astype(np.uint32)
        self._targets[self._length : self._length + len(targets)] = targets
        self._length += len(targets)
        self._sources += len(nodes)

    def trust_all(self) -> Numbers:
        """From now on, doubtful links are followed too. Returns the nodes that have one."""
        self._targets[: self._length] &= _DOUBTFUL - 1
        return np.flatnonzero(self._has_doubtful)

    def spread(self, owners: Owners, seeds: Numbers) -> None:
        """Give each node that has no owner, and that the seeds lead to, the owner of the nearest seed.

        A node that has an owner already is not passed through.
        """
        pending = deque([seeds])
        while pending:
            checkpoint()
            nodes = pending.popleft()
            while pending and len(nodes) < _STEP:
                nodes = np.concatenate([nodes, pending.popleft()])
            if len(nodes) <= _FEW:
                nodes = self._spread_one_by_one(owners, nodes)
            for start in range(0, len(nodes), _STEP):
                for sources, targets in self._leaving(nodes[start : start + _STEP]):
                    if len(reached := claim(owners, targets, owners[sources])):
                        pending.append(reached.astype(np.uint32))

    def _spread_one_by_one(self, owners: Owners, nodes: Numbers) -> Numbers:
        """Returns the nodes that are still to be followed, once they are many, or after a while."""
        first, counts, targets, owner_of = self._first.data, self._counts.data, self._targets.data, owners.data
        pending = deque(nodes.tolist())
        for _ in range(_STEP):
            if not 0 < len(pending) <= _FEW or counts[pending[0]] > _FEW:
                break
            node = pending.popleft()
            start = first[node]
            for target in targets[start : start + counts[node]]:
                if target < _DOUBTFUL and not owner_of[target]:
                    owner_of[target] = owner_of[node]
                    pending.append(target)
        return np.array(pending, np.int64)

    def _leaving(self, nodes: Numbers) -> Iterator[tuple[Numbers, Numbers]]:
        """The source and the target of each link, a bounded number at a time."""
        counts = self._counts[nodes].astype(np.int64)
        firsts = self._first[nodes].astype(np.int64)
        ends = np.cumsum(counts)
        for start in range(0, int(ends[-1]), 8 * _STEP):
            serials = np.arange(start, min(start + 8 * _STEP, int(ends[-1])))
            which = np.searchsorted(ends, serials, "right")
            targets = self._targets[firsts[which] + counts[which] - (ends[which] - serials)].astype(np.int64)
            is_trusted = targets < _DOUBTFUL
            yield nodes[which[is_trusted]], targets[is_trusted]


def claim(owners: Owners, nodes: Numbers, claimants: Owners | int) -> Numbers:
    """Give each of the nodes that has no owner yet to the first who claims it.

    Returns those nodes in the order of their claims, so that a search still visits the nearer ones first.
    """
    unowned = np.flatnonzero(owners[nodes] == 0)
    _, firsts = np.unique(nodes[unowned], return_index=True)
    winning = unowned[np.sort(firsts)]
    claimed: Numbers = nodes[winning]
    owners[claimed] = np.broadcast_to(claimants, nodes.shape)[winning]
    return claimed
