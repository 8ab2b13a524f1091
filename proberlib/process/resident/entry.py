"""The script that the supervisor process starts from, under `python -I -S`."""

import os
import sys

if __name__ == "__main__":
    # Signals to the caller's process group, SIGKILL included, must miss us.
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)

    # An empty stand-in for the package, whose public names cost imports that are of no use here.
    package = sys.modules["proberlib"] = type(sys)("proberlib")
    package.__path__ = [__file__.rsplit(os.sep, 3)[0]]

    from proberlib.process.resident.service import main

    main()
    os._exit(0)
