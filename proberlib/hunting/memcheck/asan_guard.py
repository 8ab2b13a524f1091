"""Has ASan check what a stock nginx does with dead requests and dead timers.

ASan sees only code that was compiled for it. A second finalize, or an event in a dead pool, is touched by nginx alone.
So the tracer stops nginx where it takes up a request or a timer, and looks that memory up in ASan's shadow. If it has
been freed, the process goes into ASan's own report instead, which knows where the memory was taken and freed.
"""

from __future__ import annotations

from functools import partial

from proberlib.probe.allocators import asan
from proberlib.probe.memory import PAGE_SIZE
from proberlib.trace.tracee import Thread, Tracee, Watcher

_REPORT = "__asan_report_load8"
_FREED = b"\xfd"
# For each function, which of its arguments is the request or the timer.
_GUARDED = {"ngx_http_finalize_request": 0, "ngx_http_output_filter": 0, "ngx_rbtree_delete": 1}


class AsanGuard(Watcher):
    def attach(self, process: Tracee) -> None:
        for holder in process.objects.by_path.values():
            if holder.has_malloc and (report := holder.addresses(_REPORT).get(_REPORT)):
                process.hook_nginx({name: partial(_check, report, index) for name, index in _GUARDED.items()})


def _check(report: int, index: int, thread: Thread) -> None:
    address = thread.registers.argument(index)
    # One byte of the shadow tells of eight.
    if thread.process.memory.read(asan.SHADOW.start + PAGE_SIZE + address // 8, 1) == _FREED:
        thread.registers.call_instead(report, address)
