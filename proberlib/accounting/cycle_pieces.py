"""Tells which module each word of the cycle pool belongs to. It touches no process.

Most modules keep their state in their conf, which lies in the cycle pool among those of all the others. A pool keeps no
record of its allocations, so we cut it at every address that something points to. Each piece then goes to the nearest
conf or module variable that leads to it.
"""

from __future__ import annotations

import numpy as np

from proberlib.accounting.graph import Links, Owners, claim
from proberlib.accounting.pages import Numbers
from proberlib.probe.spans import Span


def owners_of_words(
    addresses: Numbers, words: Numbers, seeds: Numbers, claimants: Owners, common: Span, nobody: int
) -> Owners:
    """`addresses` are those of `words`, in order. `seeds` are pointers, each claimed by one owner.

    All modules point at what lies in `common`, so nothing is claimed through it. What is not claimed goes to `nobody`.
    """
    sources, targets = _pointing_within(addresses, words)
    seeding, seeded = _pointing_within(addresses, seeds)
    is_cut = np.diff(addresses, prepend=0) != 8
    is_cut[targets] = is_cut[seeded] = True
    is_cut[np.searchsorted(addresses, [common.end])[0] % len(addresses)] = True
    piece_of: Numbers = np.cumsum(is_cut) - 1

    owners = np.zeros(int(piece_of[-1]) + 1, np.uint16)
    owners[piece_of[(addresses >= common.start) & (addresses < common.end)]] = nobody
    links = Links(len(owners), len(sources))
    links.add(piece_of[sources], piece_of[targets])
    links.spread(owners, claim(owners, piece_of[seeded], claimants[seeding]))
    owners[owners == 0] = nobody
    return owners[piece_of]


def _pointing_within(addresses: Numbers, words: Numbers) -> tuple[Numbers, Numbers]:
    """The indexes of the words that are among the addresses, and the indexes of those addresses."""
    near = np.flatnonzero((words >= addresses[0]) & (words <= addresses[-1]))
    places = np.searchsorted(addresses, words[near])
    is_among = addresses[places] == words[near]
    return near[is_among], places[is_among]
