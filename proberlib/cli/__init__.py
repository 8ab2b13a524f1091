"""The commands: parse, call, print."""

import sys

_print_traceback = sys.excepthook


def _unless_interrupted(kind: type[BaseException], *details: object) -> None:
    if not issubclass(kind, KeyboardInterrupt):
        _print_traceback(kind, *details)  # type: ignore[arg-type]


# Every command passes here before it imports anything else, so Ctrl-C during those imports prints no traceback.
sys.excepthook = _unless_interrupted
