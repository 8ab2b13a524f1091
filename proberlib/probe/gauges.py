"""What can be measured: each gauge's name, where it is read, and the value for "could not be read"."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from proberlib.errors import GaugeUnavailable


class Unavailable:
    """A gauge that could not be read. It refuses to be a number, since -1 minus -1 would read as clean."""

    __slots__ = ("reason",)

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __repr__(self) -> str:
        return f"Unavailable({self.reason!r})"

    def _refuse(self, *_: object) -> NoReturn:
        raise GaugeUnavailable(f"the gauge is unavailable: {self.reason}")

    # Equality refuses too: `before == after` must not pass on two readings that never happened.
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refuse
    __bool__ = __int__ = __float__ = __index__ = _refuse


# A module's own probe may add keys of any JSON type.
Value = int | float | str | bool | list[object] | None | Unavailable


class Gauge(NamedTuple):
    path: str
    section: str
    """The gauges of one section are read together."""
    summed: bool = True
    """False if all workers see the same thing, or adding it up would mean nothing."""
    sentinel: bool = False
    """The classic document holds -1 when this gauge is unavailable."""
    rising: str | None = None
    """For a gauge that falls on a leak, the one that rises."""


# In the order of the classic document's keys.
CLASSIC = (
    Gauge("flavor", "flavor", summed=False),
    Gauge("flavor_version", "flavor", summed=False),
    Gauge("pid", "identity", summed=False),
    Gauge("ppid", "identity", summed=False),
    Gauge("config_generation", "generation", summed=False),
    Gauge("page_size", "identity", summed=False),
    Gauge("connections.total", "connections"),
    Gauge("connections.free", "connections", rising="connections_used"),
    Gauge("fds", "fds", sentinel=True),
    Gauge("timers", "timers", sentinel=True),
    Gauge("fds_by_kind.socket", "fd_kinds", sentinel=True),
    Gauge("fds_by_kind.file", "fd_kinds", sentinel=True),
    Gauge("fds_by_kind.anon", "fd_kinds", sentinel=True),
    Gauge("fds_by_kind.other", "fd_kinds", sentinel=True),
    Gauge("smaps.pss", "smaps", sentinel=True),
    Gauge("smaps.private_dirty", "smaps", sentinel=True),
    Gauge("pool.cycle_used", "pool"),
    Gauge("pool.cycle_blocks", "pool"),
    Gauge("pool.cycle_large", "pool"),
    Gauge("pool.cycle_cleanup", "pool"),
    Gauge("zone.present", "zones", summed=False),
    Gauge("zone.name", "zones", summed=False),
    Gauge("zone.size", "zones", summed=False),
    Gauge("zone.slab_pages_free", "zones", summed=False, rising="shm_bytes"),
    Gauge("zone.slab_reqs", "zones", summed=False),
    Gauge("zone.slab_fails", "zones", summed=False),
    Gauge("zone.slab_used", "zones", summed=False),
)
# Read from outside even when a module has a probe of its own, as is `zones.NAME.*`.
OUTSIDE_ONLY = (
    Gauge("heap_chunks", "heap"),
    Gauge("heap_bytes", "heap"),
    Gauge("mapped_kb", "mappings"),
    Gauge("shm_bytes", "zones", summed=False),
    Gauge("connections_used", "connections"),
    Gauge("threads", "identity"),
)
ALL = CLASSIC + OUTSIDE_ONLY

_BY_NAME = {name: gauge for gauge in ALL for name in (gauge.path, gauge.path.rpartition(".")[2])}


def find(name: str) -> Gauge | None:
    """The gauge with this dotted path or leaf name."""
    if name.startswith("zones."):
        return Gauge(name, "zones", summed=False, rising="shm_bytes" if name.endswith("_free") else None)
    return _BY_NAME.get(name)


def is_outside_only(name: str) -> bool:
    gauge = find(name)
    return gauge is not None and gauge not in CLASSIC


def is_summed(path: str) -> bool:
    """Whether each worker has its own. A module's own keys do, unless they describe its shared zone."""
    gauge = find(path)
    return gauge.summed if gauge else not path.startswith("zone.")


def sections_of(names: Iterable[str] | None) -> set[str]:
    """The sections that hold `names`; all of them for None."""
    wanted = ALL if names is None else filter(None, map(find, names))
    return {gauge.section for gauge in wanted} | {"identity"}


def unknown(name: str) -> Unavailable:
    if find(name):
        return Unavailable("the snapshot does not hold it")
    import difflib

    guesses = difflib.get_close_matches(name, _BY_NAME, n=1)
    return Unavailable("there is no such gauge" + (f"; did you mean {guesses[0]}?" if guesses else ""))
