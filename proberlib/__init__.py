"""Prove that nginx and its modules give back what they take.

The names here are the whole public interface. Each is imported on first use, so that `import proberlib` is free.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from proberlib.accounting.account import memory as memory
    from proberlib.errors import CheckFailed as CheckFailed
    from proberlib.errors import GaugeUnavailable as GaugeUnavailable
    from proberlib.errors import ProberError as ProberError
    from proberlib.hunting.hunt import hunt as hunt
    from proberlib.oracles.backpressure import stall_reader as stall_reader
    from proberlib.oracles.baseline import Baseline as Baseline
    from proberlib.oracles.baseline import delta as delta
    from proberlib.oracles.baseline import no_growth as no_growth
    from proberlib.oracles.slope import slope_check as slope_check
    from proberlib.oracles.starvation import starve_fds as starve_fds
    from proberlib.oracles.waits import drain_wait as drain_wait
    from proberlib.oracles.waits import signal_wait as signal_wait
    from proberlib.probe.gauges import Unavailable as Unavailable
    from proberlib.probe.running import snapshot as snapshot
    from proberlib.probe.snapshot import Snapshot as Snapshot
    from proberlib.process.bounded import run_bounded as run_bounded
    from proberlib.report.tap import Tap as Tap
    from proberlib.server.server import Server as Server
    from proberlib.upstream.fake import FakeUpstream as FakeUpstream
    from proberlib.watching.watch import watch as watch

_HOMES = {
    "Baseline": "oracles.baseline",
    "CheckFailed": "errors",
    "FakeUpstream": "upstream.fake",
    "GaugeUnavailable": "errors",
    "ProberError": "errors",
    "Server": "server.server",
    "Snapshot": "probe.snapshot",
    "Tap": "report.tap",
    "Unavailable": "probe.gauges",
    "delta": "oracles.baseline",
    "drain_wait": "oracles.waits",
    "hunt": "hunting.hunt",
    "memory": "accounting.account",
    "no_growth": "oracles.baseline",
    "run_bounded": "process.bounded",
    "signal_wait": "oracles.waits",
    "slope_check": "oracles.slope",
    "snapshot": "probe.running",
    "stall_reader": "oracles.backpressure",
    "starve_fds": "oracles.starvation",
    "watch": "watching.watch",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'proberlib' has no attribute {name!r}")
        import importlib

        return getattr(importlib.import_module(f"proberlib.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
