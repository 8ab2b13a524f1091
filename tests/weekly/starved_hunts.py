"""A healthy module never hangs, however little of a processor it gets."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests import support

RUNS, AT_ONCE, BUSY_LOOPS = int(os.environ.get("STARVED_RUNS", "50")), 4, 6
# Each ends by itself, should this process be killed.
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"


@pytest.fixture
def on_a_crowded_core():
    """The words that put a command on a core with busy loops. Each loop has a session, and so a share, of its own."""
    pinned = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    with ExitStack() as loops:
        for _ in range(BUSY_LOOPS):
            loop = loops.enter_context(subprocess.Popen([*pinned, sys.executable, "-c", SPIN], start_new_session=True))
            loops.callback(loop.kill)
        yield pinned


def sweep(pinned, folder, location, name, **parts):
    (folder / f"{name}.conf").write_text(support.conf(location, **parts))
    command = [*pinned, support.SCRIPTS / "proberlib", "hunt", f"{name}.conf", "--load", support.LEAKY]
    flags = ["--path", "/", "--op", "faults", "--max-seconds", "1500", "--json", f"{name}.json"]
    done = subprocess.run([*command, *flags], cwd=folder, capture_output=True, text=True, timeout=1800)
    assert done.stdout, done.stderr
    return json.loads((folder / f"{name}.json").read_text()), done.stdout


@pytest.mark.timeout(3 * 3600)
def test_no_false_hang(on_a_crowded_core, tmp_path, tls):
    def healthy(number):
        # A sweep over TLS takes five times as long.
        parts = tls if number % 10 == 0 else {}
        return sweep(on_a_crowded_core, tmp_path, "leak careful;", f"healthy-{number}", **parts)

    with ThreadPoolExecutor(AT_ONCE) as hunts:
        results = list(hunts.map(healthy, range(RUNS)))
    assert [text for report, text in results if report["findings"]] == []
    # A starved sweep may run out of time, but it must have made calls fail.
    assert all(report["operations"][0]["sites"]["tried"] for report, _ in results)


def test_a_real_hang_is_still_found(on_a_crowded_core, tmp_path):
    report, text = sweep(on_a_crowded_core, tmp_path, "leak stuck;", "stuck")
    assert [cause["kind"] for cause in report["causes"]] == ["hang"], text
