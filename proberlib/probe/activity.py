"""What a server is doing: how much it has served, how many clients it has, and how its workers ended."""

from __future__ import annotations

import os
import signal
from collections import Counter
from typing import NamedTuple

from proberlib.probe.cycle import Cycle
from proberlib.probe.memory import MAX_NODES, Memory, require

# In ngx_event_t: which 32-bit word holds its flags, and two of those flags.
_FLAGS_WORD, _TIMER_SET, _CLOSED = 2, 1 << 11, 1 << 16
# More than nginx's table of 1024 processes takes in any build.
_PROCESS_TABLE_BYTES = 1024 * 48
_EVENTS_AT_ONCE = 8192


def counts_requests(memory: Memory) -> bool:
    """Only a build with stub_status counts requests."""
    return "ngx_stat_requests" in memory.nginx


def served(memory: Memory) -> int:
    """By the whole server: requests or stream sessions if it `counts_requests`, and otherwise connections."""
    names = ["ngx_connection_counter"]
    if counts_requests(memory):
        names = ["ngx_stat_requests", "ngx_stat_accepted"]
    return max(memory.word(memory.word(memory.nginx[name])) for name in names)


def clock(memory: Memory) -> int:
    """nginx's cached time, which a worker updates on each turn of its event loop."""
    return memory.word(memory.nginx["ngx_current_msec"])


class CoreConf(NamedTuple):
    """Two directives of the conf that a process runs, in seconds. Each is 0 if it is not set."""

    timer_resolution: float
    worker_shutdown_timeout: float


def core_conf(memory: Memory) -> CoreConf:
    """The core module is the first of all, and these follow `daemon` and `master_process` in its conf."""
    contexts = memory.word(memory.word(memory.nginx["ngx_cycle"]))
    daemon, master, resolution, timeout = memory.words(memory.word(contexts), 4)
    require(daemon <= 1 and master <= 1, "the core module's conf to begin with two flags")
    return CoreConf(resolution / 1000, timeout / 1000)


def connections_with_timers(memory: Memory, cycle: Cycle, event_size: int) -> int:
    """nginx gives a timeout to a connection that it is serving, and none to one that it has forgotten."""
    require(cycle.connection_count <= MAX_NODES, "a plausible number of connection slots")
    count = 0
    for start in cycle.read_events, cycle.write_events:
        for first in range(0, cycle.connection_count, _EVENTS_AT_ONCE):
            number = min(_EVENTS_AT_ONCE, cycle.connection_count - first)
            events = memory.read(start + event_size * first, event_size * number)
            # Of an event that was never used, nothing but `closed` is initialized.
            kinds = Counter(memoryview(events).cast("I")[_FLAGS_WORD :: event_size // 4].tolist())
            count += sum(times for flags, times in kinds.items() if flags & _TIMER_SET and not flags & _CLOSED)
    return count


def status_address(master: Memory, own_pid: int) -> int | None:
    """Where the master will note how that worker ended. The note outlives the start of a replacement."""
    table = master.nginx["ngx_processes"]
    pids = memoryview(master.read(table, _PROCESS_TABLE_BYTES)).cast("i")[::2].tolist()
    return table + 8 * pids.index(own_pid) + 4 if own_pid in pids else None


def bad_ending(master: Memory, address: int) -> str | None:
    """Such as "died of SIGSEGV". None for a worker that left in good order."""
    status = master.integer(address)
    if os.WIFSIGNALED(status):
        return f"died of {signal_name(os.WTERMSIG(status))}"
    return f"exited with status {os.WEXITSTATUS(status)}" if status else None


def signal_name(signum: int) -> str:
    """Most real-time signals have no name."""
    return {member.value: member.name for member in signal.Signals}.get(signum, f"signal {signum}")
