"""Lets a master load its certificates, and Perl its modules, untraced.

Each makes tens of thousands of allocations, and a stop at every one can make a reload take minutes.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from proberlib.trace.tracee import OnReturn, Thread, Tracee, Watcher

_LOADERS = (
    "ngx_ssl_create",
    "ngx_ssl_certificates",
    "ngx_ssl_certificate",
    "ngx_ssl_client_certificate",
    "ngx_ssl_trusted_certificate",
    "ngx_ssl_crl",
    "ngx_ssl_dhparam",
)


class UnwatchedLoading(Watcher):
    """Lifts the breakpoints while one of the loaders runs, so the other watchers miss what is taken in there."""

    def __init__(self) -> None:
        self.has_hidden_anything = False

    def attach(self, process: Tracee) -> None:
        # A master has one thread, so nothing else can pass unseen meanwhile.
        if not process.is_master:
            return
        process.hook_nginx(dict.fromkeys(_LOADERS, self._lift_breakpoints))
        objects = process.objects.by_path.values()
        # Perl also frees what it took earlier, which would seem to have leaked if that went unseen.
        frees = {at for one in objects if one.has_malloc for at in one.addresses("free", "realloc").values()}
        for perl in [one for one in objects if one.name.startswith("libperl")]:
            for address in perl.addresses("perl_parse").values():
                process.hook(address, partial(self._lift_breakpoints, kept=frees))

    def _lift_breakpoints(self, thread: Thread, kept: Collection[int] = ()) -> OnReturn:
        self.has_hidden_anything = True
        breakpoints = thread.process.breakpoints
        lifted = breakpoints.originals.keys() - {breakpoints.return_trap, *kept}
        for address in lifted:
            breakpoints.disarm(address)

        def put_back(_: int) -> None:
            # With no hooks left the tracer is leaving, and a breakpoint would kill the master.
            if thread.process.hooks:
                for address in lifted:
                    breakpoints.arm(address)

        return put_back
