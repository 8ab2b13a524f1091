"""How fast a hunt is, how small a leak it sees, and what a snapshot costs as the server grows."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import proberlib
from proberlib.server.ports import lease_ports
from proberlib.waiting import wait_until
from tests import support

from .figure import Figure
from .runs import hunt, medians, the_release

# The default operations but for `explore` and `memcheck`, which have groups of their own.
TRIALS = "--op", "get,post,keepalive,abort,timers,reload,variety", "--ignore", "missing_locks,blocking_calls"
# From small to large: the bytes asked of malloc, and on one request in how many.
LEAKS = [(1, 100), (1, 1), (16, 1), (256, 1), (1024, 1), (2048, 1), (4096, 1), (8192, 1)]
LEAK, LINE_OF_LEAK = "leak malloc size=16;", "memory.c:38"
PLAIN_CONF = """
load_module {module};
master_process off;
daemon off;
pid nginx.pid;
error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {{ listen 127.0.0.1:{port}; location / {{ {location} }} }}
}}
"""


def _hunt(location: str, *flags: str, status: int) -> Callable[[], dict[str, Any]]:
    return lambda: hunt("--location", location, *flags, status=status)


def _smallest_caught(check: Callable[[proberlib.Server], object]) -> str:
    for size, every in LEAKS:
        with proberlib.Server.start(load=[support.LEAKY], location=f"leak malloc size={size} every={every};") as server:
            try:
                check(server)
            except proberlib.CheckFailed:
                return f"{size} B on {'every request' if every == 1 else f'1 request in {every}'}"
    return "none"


def _line_by_hunt() -> None:
    frame = hunt("--location", LEAK, "--op", "get", status=1)["causes"][0]["stack"][0]
    if f"{Path(frame['file']).name}:{frame['line']}" != LINE_OF_LEAK:
        raise RuntimeError(f"the hunt names {frame}")


def _line_by_valgrind() -> None:
    """The quickest way to the line that valgrind has, with none of proberlib in it.

    It is `valgrind --leak-check=full` on an nginx of one process, which logs no requests. As soon as that listens, `ab`
    sends 2,000 requests, one at a time and each on its own connection, as the hunt does. nginx is then told to quit,
    and the time runs until valgrind has exited with its verdict.

    The one further flag is `--keep-debuginfo=yes`. nginx unloads its modules as it exits, so without that valgrind
    prints `???` for each of their frames.
    """
    with tempfile.TemporaryDirectory() as folder, lease_ports() as port:
        Path(folder, "nginx.conf").write_text(PLAIN_CONF.format(module=support.LEAKY, port=port, location=LEAK))
        log = Path(folder, "valgrind.log")
        nginx = [support.NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        valgrind = ["valgrind", "--leak-check=full", "--keep-debuginfo=yes", f"--log-file={log}"]
        with subprocess.Popen([*valgrind, *nginx]) as server:
            try:
                # nginx writes that file once it listens.
                wait_until(lambda: Path(folder, "nginx.pid").exists() or server.poll() is not None, 60)
                load = [support.AB, "-q", "-n", "2000", f"http://127.0.0.1:{port}/"]
                subprocess.run(load, env=os.environ | support.WITH_LIBRARIES, stdout=subprocess.DEVNULL, check=True)
                wait_until(lambda: _has_quit(server), 60, interval=0.005)
            finally:
                server.kill()
        said = log.read_text()
    if not any("definitely lost" in record and LINE_OF_LEAK in record for record in re.split(r"== \n", said)):
        raise RuntimeError(f"valgrind does not name {LINE_OF_LEAK}:\n{said}")


def _has_quit(server: subprocess.Popen[bytes]) -> bool:
    """With no master, nginx sleeps through a signal that comes just before it waits for events. So it is sent again."""
    server.send_signal(signal.SIGQUIT)
    return server.poll() is not None


def _snapshot_ms(requests: int = 0, **parts: object) -> tuple[float, int]:
    with tempfile.NamedTemporaryFile("w") as conf:
        conf.write(support.conf("leak malloc size=100;", **{"events": "worker_connections 1024;", **parts}))
        conf.flush()
        with proberlib.Server.start(conf.name, load=[support.LEAKY]) as server:
            for _ in range(requests):
                server.get()
            return medians(lambda: (server.get(), server.snapshot()), rounds=41)[0] * 1000, server.snapshot().workers[
                0
            ].number("heap_chunks")


def figures() -> Iterator[Figure]:
    works = _hunt("leak none;", status=0), _hunt("leak none;", *TRIALS, status=0), _hunt(LEAK, *TRIALS, status=1)
    with the_release() as source:
        whole, healthy, leaky, released = medians(
            *works, lambda: hunt("--location", "leak none;", status=0, source=source), rounds=5
        )
    measured = f"{whole / released:.2f}x ({whole:.1f} s against {released:.1f} s)"
    name = "a default hunt of a healthy module, against the release's"
    yield Figure(name, measured, "at most 3x", whole <= 3 * released)
    yield Figure("its trials on a leaky server, against a healthy one", f"{leaky / healthy:.2f}x", "-", None)

    plain = "--op", "get,post,keepalive,abort,reload"
    healthy, leaky = medians(_hunt("leak none;", *plain, status=0), _hunt(LEAK, *plain, status=1), rounds=5)
    yield Figure("the same without `variety`", f"{leaky / healthy:.2f}x", "at most 1.5x", leaky <= 1.5 * healthy)

    by_hunt = _smallest_caught(proberlib.hunt)
    by_rss = _smallest_caught(lambda server: proberlib.slope_check(server, "private_dirty", max_per_op=4))
    yield Figure("smallest `malloc` leak caught", f"hunt: {by_hunt}; the `private_dirty` slope: {by_rss}", "-", None)

    ours, theirs = medians(_line_by_hunt, _line_by_valgrind, rounds=7)
    measured = f"{ours / theirs:.2f}x ({ours:.2f} s against {theirs:.2f} s)"
    name = "the line of a 16-byte leak, against plain `valgrind --leak-check=full` on one process and 2,000 requests"
    yield Figure(name, measured, "at most 0.5x", ours <= theirs / 2)

    base, chunks = _snapshot_ms()
    yield Figure(
        f"a request and a snapshot of every gauge: 1 worker, 1,024 slots, {chunks:,} heap blocks",
        f"{base:.1f} ms",
        "-",
        None,
    )
    for name, grown in (
        ("heap blocks", {"requests": 9 * chunks}),
        ("connection slots", {"events": "worker_connections 10240;"}),
        ("workers", {"workers": 10}),
    ):
        cost, _ = _snapshot_ms(**grown)
        yield Figure(f"the same with ten times the {name}", f"{cost / base:.1f}x ({cost:.1f} ms)", "-", None)
