"""What an account of a worker of 1 GB takes, against reading that worker's memory once."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from unittest import mock

from proberlib.accounting.pages import ProcessPages
from proberlib.probe.memory import Memory
from proberlib.probe.spans import Span
from tests import support
from tests.accounting import hoards

from .figure import Figure
from .runs import peak_megabytes
from .timing import seconds

SESSIONS = """init_worker_by_lua_block {
    local sessions = {}
    package.loaded.app = { sessions = sessions }
    for i = 1, 1500000 do sessions[ngx.md5(i)] = { user = "user" .. i, seen = i, data = ngx.md5(-i):rep(11) } end
}"""
LUA = {"http": support.LUA["http"] + SESSIONS, "load": support.LUA["load"], "env": support.LUA["env"]}
# The request that fills the worker, the keywords of its server, and how the largest part's name must begin.
WORKERS = {
    "1.5 million Lua sessions": ("ready", LUA, "package.loaded.app.sessions"),
    "a tree of 5 million blocks": ("tree?count=5000000&size=190", {}, "held by hoarder_tree"),
    "a list of 5 million blocks": ("list?count=5000000&size=190", {}, "held by hoarder_list"),
    "32 million lost blocks": ("lose?count=32000000&size=16", {}, "blocks of 32 bytes that nothing"),
}


def _read_once(pid: int) -> None:
    with closing(Memory(pid)) as memory:
        pages = ProcessPages(memory)
        for mapping in memory.mappings:
            if mapping.permissions == "rw-p":
                sum(len(words) for _, words in pages.read(Span(mapping.start, mapping.end)))


def figures() -> Iterator[Figure]:
    for name, (request, keywords, largest) in WORKERS.items():
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, PROBER_TIMEOUT_SCALE="20"),
            hoards.start(Path(folder), request, **keywords) as server,
        ):
            worker, report = hoards.worker_of(server), Path(folder, "memory.json")
            plain = seconds(lambda worker=worker: _read_once(worker))
            command = [support.SCRIPTS / "proberlib", "memory", str(worker), "--json", report]
            began = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as running:
                megabytes = peak_megabytes(running.pid)
            taken = time.perf_counter() - began
            [process] = json.loads(report.read_text())["processes"]
        yield Figure(
            f"`memory` on a worker of {process['resident'] >> 20} MiB with {name}, against reading it once",
            f"{taken / plain:.0f}x ({taken:.1f} s), in {megabytes} MiB",
            "named, in under 15 s and 300 MB",
            process["parts"][0]["name"].startswith(largest) and taken < 15 and megabytes << 20 < 300e6,
        )
