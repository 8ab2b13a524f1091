"""Lets a master load its certificates untraced.

OpenSSL makes tens of thousands of allocations for one certificate, and a stop at each would make a reload take minutes.
"""

from __future__ import annotations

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


class UnwatchedTlsLoading(Watcher):
    """Lifts every breakpoint while one of nginx's loaders runs, so the other watchers miss what is taken in there."""

    def __init__(self) -> None:
        self.has_hidden_anything = False

    def attach(self, process: Tracee) -> None:
        # A master has one thread, so nothing else can pass unseen meanwhile.
        if process.is_master:
            process.hook_nginx(dict.fromkeys(_LOADERS, self._lift_breakpoints))

    def _lift_breakpoints(self, thread: Thread) -> OnReturn:
        self.has_hidden_anything = True
        breakpoints = thread.process.breakpoints
        lifted = breakpoints.originals.keys() - {breakpoints.return_trap}
        for address in lifted:
            breakpoints.disarm(address)

        def put_back(_: int) -> None:
            # With no hooks left the tracer is leaving, and a breakpoint would kill the master.
            if thread.process.hooks:
                for address in lifted:
                    breakpoints.arm(address)

        return put_back
