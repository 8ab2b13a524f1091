"""What a default hunt must find and what it must pass. ci/bench repeats the same table under load."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests import support

MODULE = "ngx_http_leaky_module.so"


class Case(NamedTuple):
    location: str
    op: str = "get"
    """The operation that shows it, for a leak."""
    gauge: str = ""
    evidence: str = ""
    process: str = "worker"
    http: str = ""
    tls: bool = False
    flags: tuple[str, ...] = ()


LEAKS = {
    "file": Case("leak file path=/etc/passwd;", gauge="fds", evidence="descriptors: /etc/passwd"),
    "socket": Case("leak socket;", gauge="fds", evidence="socket with no TCP peer"),
    "eventfd": Case("leak eventfd;", gauge="fds", evidence="descriptors: eventfd"),
    "timer": Case("leak timer;", gauge="timers", evidence=f"leaky_forgotten_timer ({MODULE})"),
    "cleanup": Case("leak cleanup;", gauge="cycle_cleanup", evidence=f"leaky_forgotten_cleanup ({MODULE})"),
    "request": Case("leak request;", gauge="connections_used", evidence='"GET / HTTP/1.1"'),
    "cycle-byte": Case("leak cycle size=1;", gauge="cycle_used", evidence="bytes of the cycle pool"),
    "malloc-16": Case("leak malloc size=16;", gauge="heap_chunks", evidence="blocks of 32 bytes"),
    "mmap": Case("leak mmap;", gauge="mapped_kb", evidence="kB of anonymous mappings"),
    "slab-32": Case("leak slab;", gauge="shm_bytes", evidence='32 bytes in zone "z"', http="leaky_zone z 4m;"),
    "own-pool": Case("leak pool;", gauge="pool_bytes", evidence="which outlives requests"),
    "realloc-byte": Case("leak realloc;", gauge="heap_bytes", evidence="as when a buffer keeps growing"),
    "arena": Case("leak arena;", gauge="arena_kb", evidence="written in large heap blocks"),
    "arena-from-end": Case("leak arena from=end;", gauge="arena_kb", evidence="written in large heap blocks"),
    "mapped-file": Case("leak mapped_file path=/etc/passwd;", gauge="mapped_other_kb", evidence="from /etc/passwd"),
    "child": Case("leak child every=50;", gauge="child_processes", evidence="processes named"),
    "temp-file": Case("leak temp_file;", gauge="temp_files", evidence="files left behind"),
    "memalign": Case("leak memalign;", gauge="heap_chunks", evidence="blocks of 112 bytes"),
    "period": Case("leak cycle size=928 on=period;", "timers", "cycle_used", "bytes of the cycle pool"),
    "connection-pool": Case(
        "keepalive_requests 100; leak large size=4k on=keepalive;", "keepalive", "heap_chunks", "blocks of"
    ),
    "one-in-100": Case("leak malloc size=16 every=100;", gauge="heap_chunks", evidence="blocks of 32 bytes"),
    "on-abort": Case("leak malloc size=16 on=abort;", "abort", "heap_chunks", "blocks of 32 bytes"),
    "behind-crashes": Case("leak crash every=10; leak malloc size=16;", gauge="heap_chunks", evidence="of 32 bytes"),
    "reload-file": Case(
        "leak none;", "reload", "fds", "/etc/passwd", "master", "leak_on_reload file path=/etc/passwd;"
    ),
    "reload-malloc": Case("leak none;", "reload", "heap_chunks", "blocks of", "master", "leak_on_reload malloc;"),
}

HEALTHY = {
    "return": Case(support.OK),
    "static": Case("index index.html;"),
    "proxy-keepalive": Case(
        'proxy_pass http://pool; proxy_http_version 1.1; proxy_set_header Connection "";',
        http="upstream pool { server 127.0.0.1:UPSTREAM; keepalive 8; }",
    ),
    "gzip": Case("gzip on; gzip_min_length 1;"),
    "tls": Case(support.OK, tls=True),
    "limit_req": Case(
        "limit_req zone=rate burst=5 nodelay;",
        http="limit_req_zone $binary_remote_addr zone=rate:1m rate=50r/s;",
        flags=("--expect-status", "503"),
    ),
    "open_file_cache": Case("open_file_cache max=100 inactive=60s;"),
    "cache-of-500": Case("leak malloc first=500;"),
    "freed-by-timer": Case("leak deferred;"),
    "memory-twins": Case("leak pool keep=300; leak realloc keep=300; leak arena keep=300; leak none on=period;"),
    "arena-twins": Case("leak arena from=end keep=300; leak arena from=both keep=300;"),
    "system-twins": Case(
        "leak mapped_file path=/etc/passwd keep=1; leak child every=50 keep=1; leak temp_file keep=1;",
        # It waits for the child that it ends.
        flags=("--ignore", "blocking_calls"),
    ),
}


class _Upstream(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok\n")

    do_POST = do_GET

    def log_message(self, *_):
        """A line for each refused method would bury the report of a hunt that went wrong."""


class _QuietServer(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Aborted requests end in resets."""


@contextmanager
def conf_for(case, folder, workers, tls):
    """The arguments of `proberlib hunt` for the case, with its upstream running."""
    with _QuietServer(("127.0.0.1", 0), _Upstream) as upstream:
        threading.Thread(target=upstream.serve_forever, args=(0.01,), daemon=True).start()
        http = case.http.replace("UPSTREAM", str(upstream.server_port))
        path = folder / "hunt.conf"
        path.write_text(support.conf(case.location, http=http, workers=workers, **(tls if case.tls else {})))
        try:
            yield [path, *case.flags, *(["--load", support.LEAKY] if "leak" in case.location else [])]
        finally:
            upstream.shutdown()


def is_found(case, report):
    return any(
        (finding["operation"], finding["process"], finding["gauge"]) == (case.op, case.process, case.gauge)
        and case.evidence in "\n".join(finding["evidence"])
        for finding in report["findings"]
    )
