"""`python -m proberlib.cli.lib FUNCTION WORD...`: the one way in for lib.sh and a scenario's launchers."""

from __future__ import annotations

import importlib
import os
import sys

# Each command that a scenario finds on its PATH, and its module here.
_COMMANDS = {
    "proberlib": "main",
    "prober": "prober",
    **{f"prober_{name}": name for name in ("slope_check", "signal_wait", "drain_wait", "fd_starve", "fakesrv")},
    "fakesrv": "fakesrv",
}


def main() -> int:
    name = sys.argv.pop(1)
    if name in _COMMANDS:
        sys.argv[0] = name
        return int(importlib.import_module(f"proberlib.cli.{_COMMANDS[name]}").main())
    if name == "runner":
        from proberlib.cli.lib_runner import ask_runner

        return ask_runner(sys.argv[1:])

    from proberlib.cli import lib_functions
    from proberlib.cli.helper import run_helper

    function = getattr(lib_functions, name)
    return run_helper(function.__doc__, function)


if __name__ == "__main__":
    # `-m` puts the driver's directory first, where a file of its own could pass for a standard module.
    if os.path.isdir(sys.path[0]) and os.path.samefile(sys.path[0], "."):
        del sys.path[0]
    sys.exit(main())
