"""When a sample is worth waiting for."""

from types import SimpleNamespace

import pytest

from proberlib.hunting.measure.sampler import Sampler
from proberlib.probe.gauges import Unavailable
from proberlib.probe.snapshot import ProcessSnapshot, Snapshot

IDLE = {"heap_chunks": 10, "fds": 5, "timers": 0, "threads": 1}


@pytest.mark.parametrize(
    ("up", "state", "waits"),
    [
        ({"heap_chunks": 11}, {}, False),
        ({"heap_chunks": 11}, {"timers": 1}, True),
        ({"heap_chunks": 11}, {"timers": Unavailable("unknown")}, True),
        ({"heap_chunks": 11}, {"threads": 2}, True),
        ({"heap_chunks": 11, "fds": 6}, {}, True),
    ],
)
@pytest.mark.parametrize("patient", [False, True])
def test_memory_is_waited_for_only_if_something_could_free_it(up, state, waits, patient):
    readings = iter([IDLE | state, IDLE | state | up, IDLE | state])
    target = SimpleNamespace(scale=1, snapshot=lambda *_: Snapshot([ProcessSnapshot(2, "worker", next(readings))]))
    sampler = Sampler(target, (), "numbers", only=["heap_chunks", "fds"])
    before = sampler.look(0)
    assert (not sampler.take(1, before, 0, patient=patient).above(before)) == waits
