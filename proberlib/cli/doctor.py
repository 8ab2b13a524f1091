"""Say what this host can measure and enforce, and the cure for each gap.

It boots a throwaway nginx, reads every gauge, reloads it, confines one as a
hunt does, and sets up a memory limit. Name your module, or its folder, to learn
whether it builds and loads.

    proberlib doctor
    proberlib doctor --nginx objs/nginx --load objs/ngx_http_foo_module.so

Exit status: 0 if scenarios and hunts can run, even with gaps; else 1.
"""

from __future__ import annotations

import argparse

from proberlib.cli import flags
from proberlib.report import doctor as report
from proberlib.server.checkup import examine
from proberlib.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_server(parser)


def run(args: argparse.Namespace) -> int:
    diagnoses = []
    for diagnosis in examine(Settings.resolve(vars(args))):
        diagnoses.append(diagnosis)
        print(report.describe(diagnosis), flush=True)
    print(f"\n{report.conclusion(diagnoses)}")
    return int(any(diagnosis.state == "fail" for diagnosis in diagnoses))
