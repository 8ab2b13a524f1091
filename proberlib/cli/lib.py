"""`python -m proberlib.cli.lib FUNCTION WORD...`: the one way in for lib.sh and a scenario's launchers."""

from __future__ import annotations

import importlib
import sys

_COMMANDS = ("prober", "slope_check", "signal_wait", "drain_wait", "fd_starve")


def main() -> int:
    name = sys.argv.pop(1)
    if name in _COMMANDS:
        return int(importlib.import_module(f"proberlib.cli.{name}").main())
    if name == "runner":
        from proberlib.cli.lib_runner import ask_runner

        return ask_runner(sys.argv[1:])

    from proberlib.cli import lib_functions
    from proberlib.cli.helper import run_helper

    function = getattr(lib_functions, name)
    return run_helper(function.__doc__, function, None)


if __name__ == "__main__":
    sys.exit(main())
