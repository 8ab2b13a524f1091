"""The registry of gauges, and the value for "could not be read". Helpers load this, so it loads no reader."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Literal, NamedTuple, NoReturn

from proberlib.errors import GaugeUnavailable


class UnavailableKind(Enum):
    """Why a gauge could not be read, for code that must tell the cases apart. People read the `reason`."""

    DENIED = "denied"
    """The kernel does not let us read the process."""
    FOREIGN_ALLOCATOR = "foreign allocator"
    """nginx does not allocate from glibc's heap."""
    UNKNOWN_LAYOUT = "unknown layout"
    """The memory failed our checks: this build has another layout, or the process changed it while we read."""
    NO_GLIBC = "no glibc"
    NO_TUNABLES = "no tunables"
    """glibc caches freed blocks, since nginx was started without our GLIBC_TUNABLES."""
    NO_SYMBOLS = "no symbols"
    NO_ZONE = "no zone"
    BUSY = "busy"
    """The process never came to rest."""
    OTHER = "other"


class Unavailable:
    """A gauge that could not be read. It refuses to be a number, since -1 minus -1 would read as clean."""

    __slots__ = ("kind", "reason")

    def __init__(self, reason: str, kind: UnavailableKind = UnavailableKind.OTHER) -> None:
        self.reason = reason
        self.kind = kind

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


class Margin(NamedTuple):
    """By how much a gauge may rise in a healthy process that a watch reads."""

    slack: int = 0
    per_load: int = 0
    """For each further connection that the process serves."""
    steady_slack: int | None = None
    """The slack for a rise that never pauses, if `slack` is meant for steps that come once, as when a table doubles."""


class Gauge(NamedTuple):
    path: str
    section: str
    """The file in `probe/readers/` that reads it, together with the other gauges of that section."""
    scope: Literal["process", "worker", "server"] = "process"
    """Who has one: every process, all but the master, or the server as a whole."""
    summed: bool = True
    """False if adding up the workers' values would mean nothing."""
    sentinel: bool = False
    """The classic document holds -1 when this gauge is unavailable."""
    rising: str | None = None
    """For a gauge that falls on a leak, the one that rises."""
    unit: str = ""
    """The smallest leak that it shows. A gauge that has one is watched by hunts, and by checks of "all"."""
    amount: str = ""
    """Words for its growth, if its inventory does not say it all."""
    inside: tuple[str, ...] = ()
    """It looks inside what these gauges count, so a hunt that ignores one of them ignores it too."""
    effect_of: tuple[str, ...] = ()
    """If it grows beside one of these, it tells nothing more."""
    runaway: int | None = None
    """Growth of this size is a leak at once, before it takes the machine down."""
    runs_out: bool = False
    """A worker has a fixed supply of it, so a leak ends in exhaustion."""
    is_opaque: bool = False
    """The tracer sees only a part of what it counts."""
    in_heap: bool = False
    """It can be read only while nginx allocates from a heap that we know."""
    follows_allocator: bool = False
    """Another malloc moves it at will, so it means nothing there."""
    margin: Margin | None = None
    """A gauge that has one is read by a watch."""
    rough: str | None = None
    """The gauge that a watch reads in its place, since a server that we did not start lacks our tunables."""
    is_count: bool = False
    """It counts whole things, so a watch can say how rare a leak of them it rules out."""

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


# The one section with no reader: nginx keeps no count of its reloads.
COUNTED_BY_RUNNER = "generation"
_KB, _MB = 1 << 10, 1 << 20
_UNTIL_RELOAD = "the cycle pool, which is freed only at a reload"

# In the order of the classic document's keys.
CLASSIC = (
    Gauge("flavor", "flavor", summed=False),
    Gauge("flavor_version", "flavor", summed=False),
    Gauge("pid", "identity", summed=False),
    Gauge("ppid", "identity", summed=False),
    Gauge("config_generation", COUNTED_BY_RUNNER, summed=False),
    Gauge("page_size", "identity", summed=False),
    Gauge("connections.total", "connections", "worker"),
    Gauge("connections.free", "connections", "worker", rising="connections_used"),
    Gauge("fds", "descriptors", sentinel=True, unit="descriptor", runs_out=True, margin=Margin(4, 3), is_count=True),
    Gauge("timers", "timers", "worker", sentinel=True, unit="timer", runs_out=True, margin=Margin(2, 2), is_count=True),
    Gauge("fds_by_kind.socket", "descriptors", sentinel=True),
    Gauge("fds_by_kind.file", "descriptors", sentinel=True),
    Gauge("fds_by_kind.anon", "descriptors", sentinel=True),
    Gauge("fds_by_kind.other", "descriptors", sentinel=True),
    Gauge("smaps.pss", "smaps", sentinel=True),
    Gauge("smaps.private_dirty", "smaps", sentinel=True),
    Gauge(
        "pool.cycle_used",
        "cycle_pool",
        unit="byte of cycle pool",
        amount="{} bytes of " + _UNTIL_RELOAD,
        effect_of=("cycle_cleanup", "cycle_large"),
        runaway=256 * _MB,
        margin=Margin(),
    ),
    Gauge("pool.cycle_blocks", "cycle_pool"),
    Gauge(
        "pool.cycle_large",
        "cycle_pool",
        unit="large allocation",
        amount="{} large allocations from " + _UNTIL_RELOAD,
        margin=Margin(),
    ),
    Gauge("pool.cycle_cleanup", "cycle_pool", unit="cleanup handler", margin=Margin()),
    Gauge("zone.present", "zones", "server"),
    Gauge("zone.name", "zones", "server"),
    Gauge("zone.size", "zones", "server"),
    Gauge("zone.slab_pages_free", "zones", "server", rising="shm_bytes"),
    Gauge("zone.slab_reqs", "zones", "server"),
    Gauge("zone.slab_fails", "zones", "server"),
    Gauge("zone.slab_used", "zones", "server"),
)
# Read from outside even when a module has a probe of its own, as is `zones.NAME.*`. Causes come before their effects.
OUTSIDE_ONLY = (
    Gauge(
        "connections_used",
        "connections",
        "worker",
        unit="connection",
        runs_out=True,
        margin=Margin(2, 2),
        is_count=True,
    ),
    Gauge("threads", "identity", unit="thread", amount="{} threads", runaway=500, margin=Margin()),
    Gauge("child_processes", "children", "server", unit="child process", runaway=100, margin=Margin(2, 1)),
    Gauge("temp_files", "temp_files", "server", unit="temporary file"),
    Gauge("shm_bytes", "zones", "server", unit="slab slot", runs_out=True, margin=Margin(4 * _KB, 256)),
    Gauge(
        "lua_bytes",
        "lua",
        unit="Lua value",
        runaway=256 * _MB,
        is_opaque=True,
        margin=Margin(256 * _KB, 16 * _KB, steady_slack=64 * _KB),
    ),
    Gauge(
        "pool_bytes",
        "pools",
        unit="byte of another pool",
        inside=("heap_bytes",),
        effect_of=("connections_used",),
        in_heap=True,
        margin=Margin(16 * _KB, 32 * _KB),
    ),
    Gauge(
        "heap_chunks",
        "heap",
        unit="heap block of any size",
        in_heap=True,
        # A watch adds what this process's malloc may cache to the slack, here and for the bytes.
        margin=Margin(0, 100),
        rough="rough_heap_chunks",
        is_count=True,
    ),
    Gauge(
        "heap_bytes",
        "heap",
        unit="byte added to a block",
        amount="{} more bytes in as many heap blocks, as when a buffer keeps growing",
        effect_of=("heap_chunks",),
        runaway=256 * _MB,
        in_heap=True,
        margin=Margin(0, 512 * _KB),
        rough="rough_heap_bytes",
    ),
    Gauge(
        "mapped_kb",
        "mappings",
        unit="mapped page",
        amount="{} kB of anonymous mappings",
        runaway=256 * _MB // _KB,
        follows_allocator=True,
        margin=Margin(1024, 512),
    ),
    Gauge(
        "mapped_other_kb",
        "mappings",
        unit="page of a mapped file",
        effect_of=("threads",),
        follows_allocator=True,
        margin=Margin(64),
    ),
    Gauge(
        "arena_kb",
        "arenas",
        unit="page written in an arena",
        inside=("heap_bytes", "mapped_kb"),
        effect_of=("heap_chunks", "heap_bytes", "mapped_kb"),
        is_opaque=True,
    ),
    # For a server that runs without our tunables, or on another allocator.
    Gauge("rough_heap_chunks", "heap"),
    Gauge("rough_heap_bytes", "heap"),
    Gauge("anon_kb", "resident", margin=Margin(1024, 512)),
)
ALL = CLASSIC + OUTSIDE_ONLY
SECTIONS = {gauge.section: [other for other in ALL if other.section == gauge.section] for gauge in ALL}
# Connections come first, since a forgotten one also holds a descriptor, a timer and heap blocks.
WATCHED = {gauge.name: gauge for gauge in sorted(ALL, key=lambda gauge: gauge.section != "connections") if gauge.unit}

# In place of a name: every gauge of WATCHED that can be read.
EVERY = "*"

_BY_NAME = {name: gauge for gauge in ALL for name in (gauge.path, gauge.name)}


def find(name: str) -> Gauge | None:
    """The gauge with this dotted path or leaf name."""
    if name.startswith("zones."):
        return Gauge(name, "zones", "server", rising="shm_bytes" if name.endswith("_free") else None)
    return _BY_NAME.get(name)


def spelled_out(names: Iterable[str]) -> list[str]:
    """The paths to ask a source for."""
    paths = []
    for name in names:
        if name == EVERY:
            paths += [gauge.path for gauge in WATCHED.values()]
        else:
            paths.append(name)
    return list(dict.fromkeys(paths))


def is_outside_only(name: str) -> bool:
    gauge = find(name)
    return gauge is not None and gauge not in CLASSIC


def is_summed(path: str) -> bool:
    """Whether each worker has its own. A module's own keys do, unless they describe its shared zone."""
    gauge = find(path)
    if gauge is None:
        return not path.startswith("zone.")
    return gauge.summed and gauge.scope != "server"


def sections_of(names: Iterable[str] | None) -> set[str]:
    """The sections that hold `names`; all of them for None."""
    wanted = ALL if names is None else filter(None, map(find, names))
    return {gauge.section for gauge in wanted} | {"identity"}


@cache
def reader_of(section: str) -> ModuleType:
    return import_module(f"proberlib.probe.readers.{section}")


def unknown(name: str) -> Unavailable:
    if find(name):
        return Unavailable("the snapshot does not hold it")
    import difflib

    guesses = difflib.get_close_matches(name, _BY_NAME, n=1)
    return Unavailable("there is no such gauge" + (f"; did you mean {guesses[0]}?" if guesses else ""))
