import json
import os
import sys
from contextlib import closing

import pytest

from proberlib.process import kernel
from tests import support, warm
from tests.confinement import levels
from tests.confinement.victims import Victims
from tests.users import NOBODY, skip_without_namespaces


@pytest.fixture
def uid(python):
    return NOBODY if f"--reuid={NOBODY}" in python else os.geteuid()


@pytest.fixture
def victims(public_folder, uid):
    (public_folder / "victims").mkdir()
    with closing(Victims(public_folder / "victims", uid)) as victims:
        yield victims


@pytest.fixture
def proberlib(public_folder):
    """proberlib(*arguments, level=..., python=...) runs the command where the kernel gives only that much."""

    def run(*arguments, level="everything", python=(sys.executable,), env=None):
        if level in ("everything", "no-landlock"):
            skip_without_namespaces(python)
        if level in ("everything", "no-namespaces") and not kernel.means().landlock_abi:
            pytest.skip("this kernel has no Landlock")
        env = {**support.WITH_LIBRARIES, **(env or {})}
        if level == "everything" and list(python) == [sys.executable]:
            return warm.proberlib(*arguments, env=env, cwd=public_folder)
        command = [*python, levels.__file__, level, python[-1], "-m", "proberlib", *arguments]
        return support.command("/usr/bin/env", *command, env=env, cwd=public_folder)

    return run


@pytest.fixture
def hunt(proberlib, public_folder):
    """As `proberlib`, for a short hunt. The result has the JSON report as `.report`, and `.statuses` from it."""

    def hunt(*arguments, **options):
        brief = [] if "--op" in arguments else ["--op", "get"]
        report = public_folder / "report.json"
        done = proberlib("hunt", "--ops", "20", "--settle", "60", *brief, *arguments, "--json", report, **options)
        if report.exists() and report.stat().st_size:
            done.report = json.loads(report.read_text())
            done.statuses = {status for row in done.report["operations"] for status in row["statuses"]}
        return done

    return hunt


@pytest.fixture
def write_conf(public_folder):
    """write_conf(server, ...) writes a real conf or, with `listen="127.0.0.1:@PORT@"`, a template."""

    def write(server, *, http="", main="", listen="8080"):
        path = public_folder / "nginx.conf"
        path.write_text(f"{main}\nevents {{}}\nhttp {{ {http}\nserver {{ listen {listen}; {server} }} }}\n")
        return path

    return write
