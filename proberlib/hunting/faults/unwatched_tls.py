"""Spares a sweep the thousands of allocations that nginx makes for its own certificates and TLS handshakes."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import takewhile

from proberlib.trace.faults import CallSite
from proberlib.trace.frames import function_of
from proberlib.trace.tracee import OnReturn, Thread, Tracee
from proberlib.trace.unwatched_loading import UnwatchedLoading
from proberlib.trace.unwind import Place

_HANDSHAKE = "ngx_ssl_handshake"
# With a variable in `ssl_certificate`, each handshake loads the certificate anew.
_LOADS_FOR_ONE_CLIENT = "ngx_ssl_connection_certificate"


def _has_a_module(places: Iterable[Place]) -> bool:
    return any(place.object.kind == "module" for place in places)


def _is_in_a_modules_callback(site: CallSite) -> bool:
    inner = list(takewhile(lambda place: function_of(place) != _HANDSHAKE, site.places))
    return len(inner) < len(site.places) and _has_a_module(inner)


class UnwatchedTls(UnwatchedLoading):
    """It hides only calls that have no module on their stack."""

    def __init__(self) -> None:
        super().__init__()
        self._may_skip_handshakes = False

    def learn_from(self, sites: Iterable[CallSite]) -> None:
        """These are of a watched request. OpenSSL may call a module within a handshake, as to choose a certificate."""
        self._may_skip_handshakes = not any(map(_is_in_a_modules_callback, sites))

    def attach(self, process: Tracee) -> None:
        super().attach(process)
        process.hook_nginx({_HANDSHAKE: self._shaking_hands, _LOADS_FOR_ONE_CLIENT: self._lift_breakpoints})

    def _shaking_hands(self, thread: Thread) -> OnReturn | None:
        return self._lift_breakpoints(thread) if self._may_skip_handshakes else None

    def _lift_breakpoints(self, thread: Thread, kept: Collection[int] = ()) -> OnReturn:
        if _has_a_module(thread.trail().places):
            return lambda _: None
        return super()._lift_breakpoints(thread, kept)
