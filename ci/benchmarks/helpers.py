"""The helpers, as whole processes, against the least that the same work could cost."""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import proberlib
from proberlib.probe import procfs
from proberlib.waiting import wait_until
from tests import support

from .figure import Figure
from .timing import seconds

ROUNDS = 21
BARE_SCRIPT = """
import json, socket, sys
port, warmup, ops = map(int, sys.argv[1:])
def get(path):
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.sendall(b"GET " + path + b" HTTP/1.1\\r\\nHost: prober\\r\\nConnection: close\\r\\n\\r\\n")
        return b"".join(iter(lambda: sock.recv(65536), b""))
for _ in range(warmup):
    get(b"/")
for _ in range(ops):
    get(b"/")
    json.loads(get(b"/__probe").partition(b"\\r\\n\\r\\n")[2])
"""


def _run(*argv: object) -> None:
    subprocess.run([str(word) for word in argv], check=True, stdout=subprocess.DEVNULL)


def _side_by_side(ours: Callable[[], object], floor: Callable[[], object]) -> list[float]:
    """The median ratio and both median times. Taking turns lets the machine's load weigh on both alike."""
    pairs = [(seconds(ours), seconds(floor)) for _ in range(ROUNDS)]
    return [statistics.median(a / b for a, b in pairs), *map(statistics.median, zip(*pairs, strict=True))]


def measure_as_driver() -> None:
    server = proberlib.Server.current()

    def nginx_reloads() -> None:
        (old,) = procfs.children(server.pid)
        os.kill(server.pid, signal.SIGHUP)
        wait_until(lambda: not procfs.is_alive(old), 10, interval=0.0005)

    def helpers_reload(folder: Path) -> None:
        _run(folder / "prober_signal_wait", "HUP", server.pid, server.host, server.port, 5000)
        _run(folder / "prober_drain_wait", server.pid, 1, 5000)

    def empty_scripts_reload() -> None:
        """The script that pip writes for a command imports `re` before it reaches any of our code."""
        _run(sys.executable, "-c", "import re")
        nginx_reloads()
        _run(sys.executable, "-c", "import re")

    on_the_path = Path(shutil.which("prober_signal_wait") or "").parent
    measured = {"reload": _side_by_side(partial(helpers_reload, on_the_path), nginx_reloads)}
    measured["installed"] = _side_by_side(partial(helpers_reload, support.SCRIPTS), nginx_reloads)
    measured["empty"] = _side_by_side(empty_scripts_reload, nginx_reloads)
    for ops in (60, 1000):
        ours = partial(
            _run, support.SCRIPTS / "prober_slope_check", server.host, server.port, "cycle_used", "/", 10, ops, 0
        )
        measured[str(ops)] = _side_by_side(ours, partial(_run, sys.executable, "-c", BARE_SCRIPT, server.port, 10, ops))
    print(json.dumps(measured))


def _ratio(name: str, measured: list[float], most: float) -> Figure:
    ratio, ours, floor = measured
    return Figure(
        name, f"{ratio:.2f}x ({ours * 1000:.0f} ms against {floor * 1000:.0f} ms)", f"at most {most}x", ratio <= most
    )


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        driver = "from benchmarks.helpers import measure_as_driver\nmeasure_as_driver()\n"
        scenario = support.write_scenario(Path(folder, "bench"), {"driver.py": driver})
        for source, env in (("stock nginx", {}), ("a module's probe", support.LEAKY_PROBE)):
            done = support.command(
                "proberlib", "run", scenario, cwd=folder, env={**env, "PYTHONPATH": str(support.ROOT / "ci")}
            )
            if done.returncode:
                raise RuntimeError(done.stdout + done.stderr)
            measured = json.loads(done.stdout)
            for ops in ("60", "1000"):
                yield _ratio(
                    f"`prober_slope_check`, {ops} operations, {source}, against a bare script", measured[ops], 1.5
                )
            name = f"`prober_signal_wait` and `prober_drain_wait` in a driver, {source}, against the reload"
            yield _ratio(name, measured["reload"], 1.3)
            name = f"the same, by the paths of the scripts that pip installs, {source}"
            yield Figure(name, f"{measured['installed'][0]:.2f}x", "-", None)
            name = f"two Python commands that do nothing, around the reload, {source}"
            yield Figure(name, f"{measured['empty'][0]:.2f}x", "-", None)

        command = (support.ROOT / "bin" / "proberlib", "run", "fd-starve")
        times = [seconds(lambda: support.command(*command, cwd=folder, check=True)) for _ in range(ROUNDS)]
        yield Figure(
            "`bin/proberlib run fd-starve`",
            f"{statistics.median(times):.2f} s, at worst {max(times):.2f} s",
            "under 2 s",
            max(times) < 2,
        )
